"""One export of the backbone, by torch's own exporters, holds at every size."""

import io
import warnings

import pytest
import torch

from tests.backbone.nets import assert_same, images, slim

# Maps of one token, of one window, of exactly the window, and padded ones.
SIZES = [(1, 1, 1), (1, 5, 3), (1, 20, 90), (1, 28, 28), (1, 56, 56), (1, 112, 112), (1, 33, 97)]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older exporters assume sizes above 1")
def test_torch_export():
    net, free = slim(depths=(2, 1)).eval(), torch.export.Dim.DYNAMIC
    program = torch.export.export(net, (images(1, 130, 150),), dynamic_shapes=({2: free, 3: free},))
    exported = program.module()
    for size in SIZES:
        assert_same(exported(images(*size)), net(images(*size)))


@pytest.mark.parametrize(
    "options",
    [
        dict(backend="triton", embed_dims=16, num_heads=(1, 2)),
        dict(shift_small_maps=False, use_abs_pos_embed=True),
        dict(variant="v2", shift_small_maps=False),
    ],
    ids=str,
)
def test_onnx_by_tracing(options):
    onnxruntime = pytest.importorskip("onnxruntime")
    if "backend" in options:
        pytest.importorskip("triton")
    file, axes = io.BytesIO(), {"images": {0: "batch", 2: "height", 3: "width"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", torch.jit.TracerWarning)
        torch.onnx.export(
            slim(depths=(2, 2), **options).eval(),
            (images(1, 130, 150),),
            file,
            input_names=["images"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    net = slim(depths=(2, 2), **{**options, "backend": "reference"}).eval()
    for size in [*SIZES, (3, 30, 41)]:
        maps = session.run(None, {"images": images(*size).numpy()})
        assert_same([torch.from_numpy(level) for level in maps], net(images(*size)))
