"""Comparing a fast module with the plain one that it replaces."""

import torch


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of the largest expected value."""
    assert actual.shape == expected.shape
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale + 1e-12)


def share_random_weights(fast, plain):
    """Random biases and statistics too, since zeros would hide padding faults."""
    with torch.no_grad():
        for name, value in plain.state_dict().items():
            if value.dim() == 1:
                value.uniform_(0.5, 1.5) if "var" in name else value.normal_(0, 0.3)
    fast.load_state_dict(plain.state_dict())


def assert_same_values_and_gradients(fast, plain, inputs, call, tolerance=1e-4):
    """`call(module, inputs)` gives one tensor."""
    results = []
    for module in (fast, plain):
        leaves = [x.detach().clone().requires_grad_() for x in inputs]
        output = call(module, leaves)
        seed = torch.Generator().manual_seed(0)
        direction = torch.randn(output.shape, generator=seed).to(output)
        gradients = torch.autograd.grad(output, [*leaves, *module.parameters()], direction)
        results.append([output, *gradients])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual.cpu(), expected.cpu(), tolerance)
