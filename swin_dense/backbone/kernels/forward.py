"""The forward kernel. The grid is (heads, query tiles, runs); a run is every n-th window."""

import triton
import triton.language as tl

from .tiles import (
    add_shift_mask,
    load_or_bias,
    load_or_zero,
    locate,
    matmul,
    normalised,
    position_bias,
    store,
    window_corner,
)


# Triton would otherwise build anew whenever one of these is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["windows", "height", "width", "shift"])
def forward_kernel(
    qkv,  # (B, H, W, 3C)
    qkv_bias,  # (3C,)
    table,  # ((2 * WINDOW - 1) ** 2, heads)
    logit_scales,  # (heads,) for cosine attention, else None
    out,  # written: (B, H, W, C)
    log_sums,  # written: (B, H, W, heads), the log of each softmax's denominator
    windows,
    height,
    width,
    shift,
    scale,
    WINDOW: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    head = tl.program_id(0)
    heads = tl.num_programs(0)
    if logit_scales is not None:
        scale = tl.load(logit_scales + head).to(tl.float32)
    query_slots = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if TILES == 1:  # the whole run shares one bias
        bias = position_bias(table, head, heads, query_slots, tl.arange(0, TILE), WINDOW)

    for window in range(tl.program_id(2), windows, tl.num_programs(2)):
        image, top, left = window_corner(window, height, width, shift, WINDOW)
        queries, real_queries = locate(query_slots, image, top, left, height, width, WINDOW)
        q = load_or_zero(qkv, queries, real_queries, head, 3 * heads, HEAD_DIM)
        if logit_scales is not None:
            q = normalised(q)

        # Online softmax. Every tile holds a key of the window, so `peak` is finite after the first.
        peak = tl.full((TILE,), float("-inf"), tl.float32)
        total = tl.full((TILE,), 0.0, tl.float32)
        mixed = tl.full((TILE, HEAD_DIM), 0.0, tl.float32)
        for key_tile in range(TILES):
            key_slots = key_tile * TILE + tl.arange(0, TILE)
            keys, real_keys = locate(key_slots, image, top, left, height, width, WINDOW)
            k = load_or_bias(qkv, qkv_bias, keys, real_keys, heads + head, 3 * heads, HEAD_DIM)
            v = load_or_bias(qkv, qkv_bias, keys, real_keys, 2 * heads + head, 3 * heads, HEAD_DIM)
            if logit_scales is not None:
                k = normalised(k)
            if TILES > 1:
                bias = position_bias(table, head, heads, query_slots, key_slots, WINDOW)
            scores = matmul(q, tl.trans(k), PRECISION) * scale + bias
            scores = add_shift_mask(
                scores, query_slots, key_slots, top, left, height, width, WINDOW
            )

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp(scores - new_peak[:, None])
            if TILES > 1:
                decay = tl.exp(peak - new_peak)
                total *= decay
                mixed *= decay[:, None]
            total += tl.sum(weights, 1)
            mixed += matmul(weights.to(v.dtype), v, PRECISION)
            peak = new_peak

        store(out, mixed / total[:, None], queries, real_queries, head, heads, HEAD_DIM)
        tl.store(log_sums + queries * heads + head, peak + tl.log(total), mask=real_queries)
