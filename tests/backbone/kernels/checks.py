"""The bodies of tests that run both in the interpreter and on a GPU."""

import torch
from torch.nn.parallel import DistributedDataParallel

from swin_dense import SwinDense
from swin_dense.backbone.fast import Settings
from swin_dense.backbone.fast.accelerator import Norm
from swin_dense.backbone.kernels import window_attention
from tests.backbone.kernels.oracle import (
    TOLERANCE,
    assert_all_close,
    exact_results,
    random_inputs,
    results,
)

# Of each tensor's norm, for a whole backbone under autocast against the reference in float64.
BACKBONE_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 1e-1}


def check_attention(
    device, dtype, size, heads, head_dim, window, shift, tolerance=None, cosine=False
):
    inputs = random_inputs(size, heads, head_dim, window, dtype, device)
    geometry = heads, window, shift, head_dim**-0.5
    scales = torch.linspace(3, 10, heads, device=device) if cosine else None
    actual = results(window_attention, *inputs, *geometry, logit_scales=scales)
    assert actual["out"].dtype == dtype
    expected = exact_results(inputs, *geometry, logit_scales=scales)
    assert_all_close(actual, expected, tolerance or TOLERANCE[dtype])


def check_residual_adds(device, dtype, stream_dtype, width, post_norm):
    """The row kernels against autograd in float64, with drop path for each of three images."""
    from swin_dense.backbone.fast.triton_steps import TritonSteps

    def draw(*shape, dtype=torch.float32):
        value = torch.randn(shape).to(device, dtype)
        return value, value.double().requires_grad_()

    torch.manual_seed(0)
    shape, tokens, eps = (3, 3, 5), 45, 1e-3
    steps = TritonSteps(
        Settings(shape, 1, 1, 0, 1, post_norm, (eps, eps), dtype), torch.device(device)
    )
    (x, x64), (grad, grad64) = (draw(tokens, width, dtype=stream_dtype) for _ in range(2))
    (y, y64), (grad_normed, grad_normed64) = (draw(tokens, width, dtype=dtype) for _ in range(2))
    (weight, weight64), (bias, bias64) = draw(width), draw(width)
    mask, norm = x.new_tensor([1.25, 0, 1.25]), Norm(weight, bias, eps)

    stream, normed = steps.residual_add(x, y, mask, norm)
    back = steps.residual_add_backward(
        grad, grad_normed, y if post_norm else stream, mask, norm, True
    )
    actual = dict(stream=stream, x=back.stream, y=back.branch, y_sum=back.branch_bias)
    actual |= dict(weight=back.norm, bias=back.norm_bias)

    def layer_norm(z):
        return torch.layer_norm(z, (width,), weight64, bias64, eps)

    stream64 = x64 + mask.repeat_interleave(15)[:, None] * (layer_norm(y64) if post_norm else y64)
    normed64 = stream64 if post_norm else layer_norm(stream64)
    (stream64 * grad64 + normed64 * grad_normed64).sum().backward()
    expected = dict(stream=stream64, x=x64.grad, y=y64.grad, y_sum=y64.grad.sum(0))
    expected |= dict(weight=weight64.grad, bias=bias64.grad)
    if not post_norm:
        actual |= dict(normed=normed, normed_again=back.branch_input)
        expected |= dict(normed=normed64, normed_again=normed64)

    activation = torch.nn.functional.gelu(y64)
    (of_hidden,) = torch.autograd.grad(activation, y64, grad_normed64)
    names = "hidden", "hidden_sum", "activation"
    actual |= zip(names, steps.gelu_backward(grad_normed.clone(), y), strict=True)
    expected |= zip(names, (of_hidden, of_hidden.sum(0), activation), strict=True)
    assert_all_close(actual, expected, TOLERANCE[dtype])


def check_deterministic(device, dtype, size, heads, window):
    inputs = random_inputs(size, heads, 32, window, dtype, device)
    first, second = (results(window_attention, *inputs, heads, window, 1, 0.2) for _ in range(2))
    for name in first:
        assert torch.equal(first[name], second[name]), name


def random_backbone(backend, device, **options):
    """The same weights for every backend, with biases and tables large enough to matter."""
    torch.manual_seed(0)
    net = SwinDense(backend=backend, **{"drop_path_rate": 0.0, **options})
    with torch.no_grad():
        for name, parameter in net.named_parameters():
            if "bias" in name:
                parameter.normal_(std=0.5)
            elif parameter.dim() == 1:  # a norm's, which V2 starts at zero
                parameter.normal_(1, 0.2)
            elif "logit_scale" not in name:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
    return net.to(device)


def backbone_results(net, run, images, dtype):
    net.zero_grad()
    # cuDNN would run the stem in TF32.
    with torch.backends.cudnn.flags(enabled=False):
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            torch.manual_seed(2)  # for drop path
            maps = run(images)
        torch.manual_seed(1)
        sum((x * torch.randn(x.shape).to(x.device)).sum() for x in maps).backward()
    outputs = {f"level {i}": x.detach() for i, x in enumerate(maps)}
    return outputs | {name: parameter.grad for name, parameter in net.named_parameters()}


def check_backbone(device, backend, dtype, sizes, wrap=lambda net: net, **options):
    """Outputs and every parameter's gradient equal the reference's, at each size in turn."""
    net = random_backbone(backend, device, **options)
    reference = random_backbone("reference", device, **options).double()
    run = wrap(net)
    for batch, height, width in sizes:
        images = torch.randn(batch, 3, height, width, device=device)
        actual = backbone_results(net, run, images, dtype)
        expected = backbone_results(reference, reference, images.double(), torch.float32)
        # Some of V2's gradients are sums that nearly cancel, for the reference under autocast too.
        usual = expected
        if dtype != torch.float32:
            plain = random_backbone("reference", device, **options)
            usual = backbone_results(plain, plain, images, dtype)
        for name, value in expected.items():
            error = (actual[name].double() - value).norm()
            limit = max(BACKBONE_TOLERANCE[dtype] * value.norm(), 2 * (usual[name] - value).norm())
            assert error <= limit, (name, error / value.norm())


def check_distributed(device, folder, sizes, **options):
    """DDP raises on the second step if a gradient of the first did not reach it."""
    store = torch.distributed.FileStore(str(folder / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        check_backbone(device, "triton", torch.float32, sizes, DistributedDataParallel, **options)
    finally:
        torch.distributed.destroy_process_group()
