"""The backward kernel. The grid is (heads, tiles or pairs of tiles, runs).

Every number is summed by one program in a fixed order, so there are no atomics:

    gradient of   sums over   so a program keeps
    q             keys        one query tile, and sweeps the key tiles
    k, v          queries     one key tile, and sweeps the query tiles
    the table     windows     one pair of tiles

Where a window is one tile these coincide, and one launch has all three flags set. A larger window
takes three launches with one flag each.
"""

import triton
import triton.language as tl

from .tiles import (
    add_shift_mask,
    load_or_bias,
    load_or_zero,
    locate,
    matmul,
    normalised,
    normalised_backward,
    position_bias,
    store,
    window_corner,
)


@triton.jit(do_not_specialize=["windows", "height", "width", "shift"])
def backward_kernel(
    qkv,  # these six as in the forward kernel
    qkv_bias,
    table,
    logit_scales,
    out,  # None where a window is one tile
    log_sums,
    grad_out,  # (B, H, W, C)
    grad_qkv,  # written: (B, H, W, 3C)
    scale_sums,  # written: (runs, TILES, heads), the logit scales' gradients; None without them
    score_sums,  # written: (runs, heads, TILES * TILE, TILES * TILE), the scores' gradients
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
    FOR_Q: tl.constexpr,
    FOR_KV: tl.constexpr,
    FOR_TABLE: tl.constexpr,
):
    head = tl.program_id(0)
    heads = tl.num_programs(0)
    run = tl.program_id(2)
    key_part = heads + head
    value_part = 2 * heads + head
    if logit_scales is not None:
        scale = tl.load(logit_scales + head).to(tl.float32)
    own_keys = tl.program_id(1) % TILES * TILE + tl.arange(0, TILE)
    own_queries = own_keys
    if FOR_TABLE:
        if TILES > 1:  # else the compiler would keep two copies of the same addresses
            own_queries = tl.program_id(1) // TILES * TILE + tl.arange(0, TILE)
        bias = position_bias(table, head, heads, own_queries, own_keys, WINDOW)
    score_sum = tl.full((TILE, TILE), 0.0, tl.float32)
    scale_sum = tl.full((TILE,), 0.0, tl.float32)

    for window in range(run, windows, tl.num_programs(2)):
        image, top, left = window_corner(window, height, width, shift, WINDOW)
        grad_q = tl.full((TILE, HEAD_DIM), 0.0, tl.float32)
        grad_k = tl.full((TILE, HEAD_DIM), 0.0, tl.float32)
        grad_v = tl.full((TILE, HEAD_DIM), 0.0, tl.float32)

        for step in range(1 if FOR_TABLE else TILES):
            swept = step * TILE + tl.arange(0, TILE)
            query_slots = own_queries if FOR_TABLE or FOR_Q else swept
            key_slots = own_keys if FOR_TABLE or FOR_KV else swept
            queries, real_queries = locate(query_slots, image, top, left, height, width, WINDOW)
            keys, real_keys = locate(key_slots, image, top, left, height, width, WINDOW)
            q = load_or_zero(qkv, queries, real_queries, head, 3 * heads, HEAD_DIM)
            k = load_or_bias(qkv, qkv_bias, keys, real_keys, key_part, 3 * heads, HEAD_DIM)
            v = load_or_bias(qkv, qkv_bias, keys, real_keys, value_part, 3 * heads, HEAD_DIM)
            grad_o = load_or_zero(grad_out, queries, real_queries, head, heads, HEAD_DIM)
            # A padded query's output is cropped away: +inf gives it weights of zero.
            log_sum = tl.load(log_sums + queries * heads + head, real_queries, float("inf"))
            if logit_scales is not None:
                q, k = normalised(q), normalised(k)
            if not FOR_TABLE:
                bias = position_bias(table, head, heads, query_slots, key_slots, WINDOW)

            scores = matmul(q, tl.trans(k), PRECISION) * scale + bias
            scores = add_shift_mask(
                scores, query_slots, key_slots, top, left, height, width, WINDOW
            )
            weights = tl.exp(scores - log_sum[:, None])
            grad_weights = matmul(grad_o, tl.trans(v), PRECISION)
            if TILES == 1:
                mean = tl.sum(weights * grad_weights, 1)
            else:  # the same sum, without the other tiles' keys at hand
                o = load_or_zero(out, queries, real_queries, head, heads, HEAD_DIM)
                mean = tl.sum(o.to(tl.float32) * grad_o.to(tl.float32), 1)
            grad_scores = weights * (grad_weights - mean[:, None])

            if FOR_TABLE:
                score_sum += grad_scores
            if FOR_Q:
                grad_q += matmul(grad_scores.to(k.dtype), k, PRECISION)
            if FOR_KV:
                grad_k += matmul(tl.trans(grad_scores.to(q.dtype)), q, PRECISION)
                grad_v += matmul(tl.trans(weights.to(q.dtype)), grad_o, PRECISION)

        tokens, real = locate(own_keys, image, top, left, height, width, WINDOW)
        if FOR_Q:
            if logit_scales is not None:
                own = load_or_zero(qkv, tokens, real, head, 3 * heads, HEAD_DIM)
                grad_q, along = normalised_backward(grad_q, own)
                scale_sum += along
            store(grad_qkv, grad_q * scale, tokens, real, head, 3 * heads, HEAD_DIM)
        if FOR_KV:
            if logit_scales is not None:
                own = load_or_bias(qkv, qkv_bias, tokens, real, key_part, 3 * heads, HEAD_DIM)
                grad_k, along = normalised_backward(grad_k, own)
            store(grad_qkv, grad_k * scale, tokens, real, key_part, 3 * heads, HEAD_DIM)
            store(grad_qkv, grad_v, tokens, real, value_part, 3 * heads, HEAD_DIM)

    if FOR_Q and logit_scales is not None:
        tl.store(scale_sums + (run * TILES + tl.program_id(1)) * heads + head, tl.sum(scale_sum))
    if FOR_TABLE:
        rows = (run * heads + head) * TILES * TILE + own_queries
        tl.store(score_sums + rows[:, None] * TILES * TILE + own_keys[None, :], score_sum)
