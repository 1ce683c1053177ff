"""Loads, stores and products of (TILE, HEAD_DIM) tiles, shared by both passes.

A token of `qkv` holds 3 * heads *parts* of HEAD_DIM channels: every head's query, then every key,
then every value. A token of the output holds `heads` parts.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def addresses(base, tokens, part, parts, HEAD_DIM: tl.constexpr):
    """Multiplying by HEAD_DIM last shows the compiler that rows are aligned for 16-byte access."""
    return base + ((tokens * parts + part) * HEAD_DIM)[:, None] + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def load_or_zero(base, tokens, real, part, parts, HEAD_DIM: tl.constexpr):
    return tl.load(addresses(base, tokens, part, parts, HEAD_DIM), mask=real[:, None], other=0.0)


@triton.jit
def load_or_bias(qkv, qkv_bias, tokens, real, part, parts, HEAD_DIM: tl.constexpr):
    """Swin pads with zeros ahead of the qkv layer, so a padded key or value is its bias."""
    tile = load_or_zero(qkv, tokens, real, part, parts, HEAD_DIM)
    bias = tl.load(qkv_bias + part * HEAD_DIM + tl.arange(0, HEAD_DIM))
    return tl.where(real[:, None], tile, bias.to(tl.float32).to(tile.dtype)[None, :])


@triton.jit
def store(base, tile, tokens, real, part, parts, HEAD_DIM: tl.constexpr):
    pointers = addresses(base, tokens, part, parts, HEAD_DIM)
    tl.store(pointers, tile.to(base.dtype.element_ty), mask=real[:, None])


@triton.jit
def matmul(a, b, PRECISION: tl.constexpr):
    """a @ b, accumulated in fp32."""
    if INTERPRETED:  # the interpreter would multiply bf16's bit patterns as integers
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, input_precision=PRECISION)


@triton.jit
def unit_rows(tile):
    """In fp32, and what each row was multiplied by. That is 0 for a row of zeros, as of padding."""
    tile = tile.to(tl.float32)
    length = tl.sqrt(tl.sum(tile * tile, 1))
    factor = tl.where(length > 0, 1 / tl.maximum(length, 1e-12), 0.0)[:, None]
    return tile * factor, factor


@triton.jit
def normalised(tile):
    unit, _ = unit_rows(tile)
    return unit.to(tile.dtype)


@triton.jit
def normalised_backward(grad, tile):
    """The gradient of `tile`, and each row of `grad`'s part along its unit row."""
    unit, factor = unit_rows(tile)
    along = tl.sum(grad * unit, 1)
    return (grad - unit * along[:, None]) * factor, along
