"""Window attention the long way (pad, roll, partition, mask), and inputs to compare it on."""

import torch


def partition(x, window):
    batch, height, width, channels = x.shape
    x = x.view(batch, height // window, window, width // window, window, channels)
    return x.transpose(2, 3).reshape(batch, -1, window * window, channels)


def plain_attention(qkv, qkv_bias, table, heads, window, shift, scale, logit_scales=None):
    batch, height, width, channels = qkv.shape
    rows, columns = height + -height % window, width + -width % window
    filling = qkv.new_zeros(channels) if qkv_bias is None else qkv_bias
    padded = filling.expand(batch, rows, columns, channels).clone()
    padded[:, :height, :width] = qkv
    tokens = partition(padded.roll((-shift, -shift), (1, 2)), window)
    q, k, v = tokens.unflatten(3, (3, heads, -1)).permute(3, 0, 1, 4, 2, 5)

    if logit_scales is not None:
        q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
        scale = logit_scales[:, None, None]

    places = torch.cartesian_prod(torch.arange(window), torch.arange(window)).to(qkv.device)
    dy, dx = (places[:, None] - places[None] + window - 1).unbind(2)
    scores = q @ k.mT * scale + table[dy * (2 * window - 1) + dx].permute(2, 0, 1)
    if shift:
        regions = qkv.new_zeros(1, rows, columns, 1)
        for start in (-window, -shift):
            regions[:, start:] += 3
            regions[:, :, start:] += 1
        regions = partition(regions, window)
        scores = scores - 100 * (regions != regions.mT)[:, :, None]

    out = (scores.softmax(-1) @ v).transpose(2, 3)
    out = out.reshape(batch, rows // window, columns // window, window, window, -1).transpose(2, 3)
    return out.reshape(batch, rows, columns, -1).roll((shift, shift), (1, 2))[:, :height, :width]


def random_inputs(size, heads, head_dim, window, dtype=torch.float32, device="cpu"):
    """qkv, its bias, the table and a gradient for the output, as autocast would hand them over."""
    torch.manual_seed(0)
    channels = heads * head_dim
    qkv = torch.randn(*size, 3 * channels).to(device, dtype)
    qkv_bias = torch.randn(3 * channels).to(dtype).to(device, torch.float32)
    table = torch.randn((2 * window - 1) ** 2, heads).to(device)
    return qkv, qkv_bias, table, torch.randn(*size, channels).to(device, dtype)


def results(attention, qkv, qkv_bias, table, grad_out, *geometry, logit_scales=None):
    """The output and every gradient, by name."""
    leaves = dict(qkv=qkv, qkv_bias=qkv_bias, table=table, logit_scales=logit_scales)
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items() if x is not None}
    arguments = leaves["qkv"], leaves.get("qkv_bias"), leaves["table"], *geometry
    out = attention(*arguments, leaves.get("logit_scales"))
    out.backward(grad_out)
    found = {"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items()}
    if qkv_bias is not None:  # with what reaches it by the qkv layer
        found["qkv_bias"] = found["qkv_bias"] + found["qkv"].sum((0, 1, 2), dtype=table.dtype)
        if logit_scales is not None:  # V2's keys have none
            found["qkv_bias"] = found["qkv_bias"].view(3, -1)[::2]
    return found


def exact_results(inputs, *geometry, logit_scales=None):
    *inputs, scales = (x if x is None else x.double() for x in (*inputs, logit_scales))
    return results(plain_attention, *inputs, *geometry, logit_scales=scales)


# Of each tensor's largest value. The interpreter truncates to bf16, where a GPU rounds.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


def assert_all_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        error = (actual[name].double() - value).abs().max().item()
        limit = tolerance * value.abs().max().item() + 1e-6
        assert error <= limit, f"{name} is off by {error:.3g}; the limit is {limit:.3g}"
