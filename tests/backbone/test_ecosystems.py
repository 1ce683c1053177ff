"""docs/drop-in.md's examples for other libraries, run as they are written but with a slim Swin."""

import re
from pathlib import Path

import pytest

from swin_dense import SwinDense
from tests.backbone.nets import assert_same, images, randomise

PAGE = Path(__file__).parents[2] / "docs/drop-in.md"
_, TORCHVISION, SMP, PEFT = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def run(example, arguments=""):
    names = {}
    exec(
        example.replace("pretrained=True", f"embed_dims=24, depths=(2, 1, 1, 1){arguments}"), names
    )
    return names


def test_torchvisions_mask_rcnn():
    assert run(TORCHVISION)["found"]["masks"].shape == (5, 1, 101, 150)


@pytest.mark.parametrize("decoder", ["Unet", "FPN", "Segformer"])
def test_an_encoder_for_segmentation_models_pytorch(decoder):
    names = run(SMP.replace("smp.Unet", f"smp.{decoder}"), ", drop_path_rate=0.0")
    assert names["logits"].shape == (2, 5, 64, 96)
    names["logits"].square().sum().backward()
    assert all(parameter.grad.any() for parameter in names["model"].encoder.parameters())


@pytest.mark.parametrize("variant", ["v1", "v2"])
def test_lora_learns_and_merges(variant):
    names = run(PEFT, f", variant={variant!r}")
    model, x = randomise(names["model"]).eval(), images(1, 45, 70)
    adapted = model(x)
    sum(level.sin().sum() for level in adapted).backward()
    learning = [name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()]
    assert len(learning) == 5 * 3 * 2 + 4 * 2  # blocks x layers x (A, B), and the output norms

    merged = SwinDense(embed_dims=24, depths=(2, 1, 1, 1), variant=variant).eval()
    merged.load_state_dict(model.merge_and_unload().state_dict())
    assert_same(merged(x), adapted)
