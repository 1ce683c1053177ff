"""A direct launch hands the driver what Triton's own path would."""

from unittest import mock

import pytest
import torch

from benchmarks import backbones
from benchmarks.backbone_counts import idle_kernels
from swin_dense import SwinDense

triton = pytest.importorskip("triton", minversion="3.6")
pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="TRITON_INTERPRET is set")


def work():
    """All that may choose a build: models, dtypes, masks, sizes of 1 and 16, alignment, 64 bits."""
    from swin_dense.backbone.kernels import launch, rows

    size = dict(embed_dims=16, depths=(2, 1), num_heads=(1, 1), drop_path_rate=0.5)
    for options in (dict(window_size=4), dict(variant="v2", window_size=9)):
        net = SwinDense(backend="triton", **size, **options)
        for dtype in (torch.float32, torch.bfloat16):
            for batch, height, width in [(1, 4, 4), (2, 64, 64), (3, 21, 45)]:
                backbones.step(net, torch.zeros(batch, 3, height, width), dtype, train=True)
    for offset, tokens in [(0, 5), (1, 5), (0, 2**31), (4, 5)]:
        x = torch.zeros(64)[offset:]
        arguments = dict(tokens=tokens, channels=8, ROWS=1, COLUMNS=8)
        launch.run(rows.gelu_backward_kernel, (1, 1, 1), (x,) * 5, arguments)


def launches(direct):
    """The grid, the build and every argument of each launch, and how often Triton searched."""
    log, search = [], triton.JITFunction.run

    def note(*given):
        log.append([(x.shape, x.dtype) if torch.is_tensor(x) else x for x in given])

    with (
        idle_kernels(note),
        mock.patch("swin_dense.backbone.kernels.launch.DIRECT", direct),
        mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=search) as searches,
    ):
        work()
    return log, searches.call_count


def test_the_same_builds_get_the_same_arguments():
    from swin_dense.backbone.kernels import launch

    if not launch.DIRECT:
        pytest.skip("this Triton is never bypassed")
    (ours, our_searches), (tritons, searches) = launches(direct=True), launches(direct=False)
    assert ours == tritons
    assert searches == len(tritons) > 2 * our_searches
