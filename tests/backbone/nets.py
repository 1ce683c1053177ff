"""Small networks with every parameter random, and comparisons of outputs and gradients."""

import torch

from swin_dense import SwinDense

SLIM = dict(embed_dims=8, depths=(2, 2, 2, 2), num_heads=(1, 2, 2, 4), drop_path_rate=0.0)


def randomise(net, seed=0):
    """Zero biases would hide faults in padding, and unit norms faults in their gradients."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in net.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("weight") and parameter.ndim > 1:
                parameter.copy_(noise * parameter[0].numel() ** -0.5)
            else:
                parameter.copy_(0.3 * noise + name.endswith("weight"))
    return net


def slim(backend="auto", **options):
    """The same options give the same weights, whatever the backend."""
    return randomise(SwinDense(backend=backend, **{**SLIM, **options}))


def images(batch, height, width, channels=3):
    generator = torch.Generator().manual_seed(height * 1000 + width)
    return torch.randn(batch, channels, height, width, generator=generator)


def outputs_and_gradients(net, x, seed=0, autocast=None):
    """Every output, and the gradient of a random projection of them, by name."""
    x = x.clone().requires_grad_()
    net.zero_grad()
    torch.manual_seed(seed)
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        outputs = net(x)
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(out.shape, generator=generator).to(out.device) for out in outputs]
    sum((out * weight).sum() for out, weight in zip(outputs, weights, strict=True)).backward()
    results = {f"output {i}": out.detach() for i, out in enumerate(outputs)}
    results["input"] = x.grad
    for name, parameter in net.named_parameters():
        if parameter.grad is not None:
            results[name.removeprefix("_orig_mod.")] = parameter.grad
    return results


def assert_same(actual, expected, tolerance=1e-4):
    """Each tensor's largest error, relative to its largest value."""
    if not isinstance(expected, dict):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        error = (actual[name].cpu().double() - value.cpu().double()).abs().max()
        # What leaks through the shift's mask, exp(-100), is subnormal and has few digits.
        limit = tolerance * value.abs().max() + torch.finfo(torch.float32).tiny
        assert error <= limit, f"{name}: {error} in {value.abs().max()}"
