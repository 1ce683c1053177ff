"""What both passes of attention share: a tile's coordinates, loads, stores and products.

Padding, shift, partition, mask and position bias are all index arithmetic. A *slot* numbers the
places in a window row by row. Tiles are powers of two, so a tile may end in slots past the window's
last; those take no part. A *token* numbers the places in the unpadded, unshifted (B, H, W) map.

A tile of values is (TILE, HEAD_DIM). A token of `qkv` holds 3 * heads *parts* of HEAD_DIM channels:
every head's query, then every key, then every value. A token of the output holds `heads` parts.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def window_corner(window, height, width, shift, WINDOW: tl.constexpr):
    """The image that a window lies in, and the row and column of its first slot."""
    down = (height + WINDOW - 1) // WINDOW
    across = (width + WINDOW - 1) // WINDOW
    # Rolling the map up and left is moving the windows down and right.
    top = window // across % down * WINDOW + shift
    left = window % across * WINDOW + shift
    return window // (down * across), top, left


@triton.jit
def padded(size, WINDOW: tl.constexpr):
    return (size + WINDOW - 1) // WINDOW * WINDOW


@triton.jit
def locate(slots, image, top, left, height, width, WINDOW: tl.constexpr):
    """Each slot's token, and whether that is real: neither padding nor past the window's end."""
    y = top + slots // WINDOW
    x = left + slots % WINDOW
    y = tl.where(y < padded(height, WINDOW), y, y - padded(height, WINDOW))
    x = tl.where(x < padded(width, WINDOW), x, x - padded(width, WINDOW))
    tokens = (image.to(tl.int64) * height + y) * width + x  # 64 bits, as is every offset from it
    return tokens, (slots < WINDOW * WINDOW) & (y < height) & (x < width)


@triton.jit
def add_shift_mask(scores, query_slots, key_slots, top, left, height, width, WINDOW: tl.constexpr):
    """Keeps slots that wrapped around an edge from those that did not, by Swin's -100."""
    rows = top + WINDOW - padded(height, WINDOW)  # how many wrap: `shift` in the last window
    columns = left + WINDOW - padded(width, WINDOW)
    if (rows > 0) | (columns > 0):
        queries = query_slots[:, None]
        keys = key_slots[None, :]
        apart = (queries < (WINDOW - rows) * WINDOW) != (keys < (WINDOW - rows) * WINDOW)
        # The map's first columns. With `left` in it, this is not hoisted to sit in registers.
        apart |= ((left + queries) % WINDOW < columns) != ((left + keys) % WINDOW < columns)
        scores = tl.where(apart, scores - 100.0, scores)
    return scores


@triton.jit
def position_bias(table, head, heads, query_slots, key_slots, WINDOW: tl.constexpr):
    """One head's (queries, keys) bias; -inf for keys past the end of the window."""
    SPAN: tl.constexpr = 2 * WINDOW - 1
    # The table's row, (dy + WINDOW - 1) * SPAN + dx + WINDOW - 1, is linear in both positions.
    query_part = (query_slots // WINDOW + WINDOW - 1) * SPAN + query_slots % WINDOW + WINDOW - 1
    key_part = key_slots // WINDOW * SPAN + key_slots % WINDOW
    rows = query_part[:, None] - key_part[None, :]
    is_query = query_slots[:, None] < WINDOW * WINDOW
    is_key = key_slots[None, :] < WINDOW * WINDOW
    bias = tl.load(table + rows * heads + head, mask=is_query & is_key, other=0.0)
    return tl.where(is_key, bias.to(tl.float32), float("-inf"))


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
