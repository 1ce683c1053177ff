"""A whole SwinDense(backend="triton"), in the interpreter, against backend="reference"."""

from unittest import mock

import pytest
import torch

from tests.backbone.kernels.checks import check_backbone, check_distributed
from tests.backbone.kernels.interpreter import interpreted

pytest.importorskip("triton", minversion="3.6")

TWO_STAGES = dict(embed_dims=16, depths=(2, 2), num_heads=(1, 1))
ONE_STAGE = dict(embed_dims=16, depths=(2,), num_heads=(1,), window_size=4)


@pytest.mark.parametrize(("window", "size"), [(7, (2, 35, 18)), (12, (1, 50, 18))])
@interpreted
def test_outputs_and_every_gradient(window, size):
    """The first map is no multiple of the window, and the second is smaller than one."""
    with mock.patch("swin_dense.backbone.fast.accelerator.NARROW", 16):  # the second keeps qkv
        check_backbone("cpu", "triton", torch.float32, [size], window_size=window, **TWO_STAGES)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("with_cp", [False, True])
@interpreted
def test_autocast_and_checkpointing(dtype, with_cp):
    check_backbone("cpu", "triton", dtype, [(1, 20, 11)], with_cp=with_cp, **ONE_STAGE)


@pytest.mark.parametrize(
    "options",
    [
        dict(qkv_bias=False, qk_scale=0.5),
        dict(shift_small_maps=False),
        dict(drop_path_rate=0.5),
        dict(variant="v2", drop_path_rate=0.5),
        dict(variant="v2", act_cfg=dict(type="ReLU")),  # layer by layer, through the op
    ],
    ids=str,
)
@interpreted
def test_options_that_reach_the_kernels(options):
    batch = 3 if "drop_path_rate" in options else 1
    check_backbone("cpu", "triton", torch.float32, [(batch, 20, 11)], **ONE_STAGE, **options)


@interpreted
def test_v2_in_float16_on_padded_windows():
    check_backbone("cpu", "triton", torch.float16, [(1, 20, 11)], variant="v2", **ONE_STAGE)


@interpreted
def test_distributed_data_parallel(tmp_path):
    check_distributed("cpu", tmp_path, [(1, 20, 11), (1, 9, 9)], **ONE_STAGE)


@interpreted
def test_compiles_as_one_graph_that_holds_the_op():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def wrap(net):
        return torch.compile(net, backend=backend, fullgraph=True, dynamic=True)

    sizes = [(1, 21, 19), (1, 26, 37)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        check_backbone("cpu", "triton", torch.float32, sizes, wrap, **ONE_STAGE)
    assert "swin_dense.window_attention" in graphs[0]
