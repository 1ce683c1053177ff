"""The kernels between a block's matmuls. Each takes a tile of ROWS tokens, and computes in fp32.

A residual add (see fast/accelerator.py) includes drop path, a norm and a cast. An argument that is
None leaves its part out of the build. Gradients of biases and norms add up in each program over
its own tiles, and torch adds the programs' sums, so their order is fixed.
"""

import triton
import triton.language as tl

# Triton would otherwise build anew whenever one of these is 1 or a multiple of 16.
_SIZES = ["drop_path_mask", "tokens", "per_image"]


@triton.jit
def load(pointers, inside):
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def store(pointers, tile, inside):
    tl.store(pointers, tile.to(pointers.dtype.element_ty), mask=inside)


@triton.jit
def standardise(x, inside, eps, WIDTH: tl.constexpr):
    """Rows of mean 0 and variance 1, and the factor that made them so."""
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + eps)[:, None]
    return centred * factor, factor


@triton.jit
def standardise_backward(grad, standard, factor, WIDTH: tl.constexpr):
    mean = tl.sum(grad, 1)[:, None] / WIDTH
    along = tl.sum(grad * standard, 1)[:, None] / WIDTH
    return (grad - mean - standard * along) * factor


@triton.jit
def affine(standard, weight, bias, columns, WIDTH: tl.constexpr):
    out = standard * load(weight + columns, columns < WIDTH)
    if bias is not None:
        out += load(bias + columns, columns < WIDTH)
    return out


@triton.jit
def drop_path(tile, drop_path_mask, rows, tokens, per_image):
    if drop_path_mask is not None:
        tile *= load(drop_path_mask + rows // per_image, rows < tokens)
    return tile


@triton.jit(do_not_specialize=_SIZES)
def residual_add_kernel(
    x,  # (tokens, WIDTH)
    branch,
    drop_path_mask,  # (B,)
    weight,  # of the norm
    bias,
    stream,  # written: x + drop_path_mask * branch
    branch_input,  # written: the stream's norm
    tokens,
    per_image,
    eps,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    POST_NORM: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at, inside = rows.to(tl.int64) * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
    total = load(x + at, inside)
    if branch is not None:
        added = load(branch + at, inside)
        if POST_NORM:
            added, _ = standardise(added, inside, eps, WIDTH)
            added = affine(added, weight, bias, columns, WIDTH)
        total += drop_path(added, drop_path_mask, rows, tokens, per_image)
        # The norm reads the sum as it is stored, as the backward pass will.
        total = total.to(stream.dtype.element_ty).to(tl.float32)
        store(stream + at, total, inside)
    if branch_input is not None:
        total, _ = standardise(total, inside, eps, WIDTH)
        store(branch_input + at, affine(total, weight, bias, columns, WIDTH), inside)


@triton.jit(do_not_specialize=_SIZES)
def residual_add_backward_kernel(
    grad_stream,  # (tokens, WIDTH)
    grad_branch_input,
    normalised,  # the norm's input: the stream, or with POST_NORM the branch
    drop_path_mask,
    weight,
    bias,
    grad_x,  # written
    grad_branch,  # written
    branch_input,  # written again
    sums,  # written: (programs, 3, WIDTH), for the branch's bias and the norm's weight and bias
    tokens,
    per_image,
    eps,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    POST_NORM: tl.constexpr,
):
    columns = tl.arange(0, COLUMNS)[None, :]
    branch_sum = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    weight_sum = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    bias_sum = tl.full((ROWS, COLUMNS), 0.0, tl.float32)

    for start in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        at, inside = rows.to(tl.int64) * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        grad = load(grad_stream + at, inside)
        if weight is not None:
            standard, factor = standardise(load(normalised + at, inside), inside, eps, WIDTH)
            gain = load(weight + columns, columns < WIDTH)
        if grad_branch_input is not None:
            from_branch = load(grad_branch_input + at, inside)
            if not POST_NORM:
                store(branch_input + at, affine(standard, weight, bias, columns, WIDTH), inside)
                weight_sum += from_branch * standard
                bias_sum += from_branch
                from_branch = standardise_backward(from_branch * gain, standard, factor, WIDTH)
            grad += from_branch
            store(grad_x + at, grad, inside)
        if grad_branch is not None:
            grad = drop_path(grad, drop_path_mask, rows, tokens, per_image)
            if POST_NORM:
                weight_sum += grad * standard
                bias_sum += grad
                grad = standardise_backward(grad * gain, standard, factor, WIDTH)
            store(grad_branch + at, grad, inside)
            branch_sum += grad

    own = sums + tl.program_id(0) * 3 * WIDTH + columns
    store(own, tl.sum(branch_sum, 0)[None, :], columns < WIDTH)
    store(own + WIDTH, tl.sum(weight_sum, 0)[None, :], columns < WIDTH)
    store(own + 2 * WIDTH, tl.sum(bias_sum, 0)[None, :], columns < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def gelu_backward_kernel(
    grad_activation,  # (tokens, channels)
    hidden,
    grad_hidden,  # written, and may be `grad_activation`
    activation,  # written again
    sums,  # written: (programs, channels), for the bias
    tokens,
    channels,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    bias_sum = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        at, inside = rows.to(tl.int64) * channels + columns, (rows < tokens) & (columns < channels)
        x = load(hidden + at, inside)
        below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # the normal distribution function
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
        grad = load(grad_activation + at, inside) * (below + x * density)
        store(grad_hidden + at, grad, inside)
        store(activation + at, x * below, inside)
        bias_sum += grad
    own = sums + tl.program_id(0) * channels + columns
    store(own, tl.sum(bias_sum, 0)[None, :], columns < channels)
