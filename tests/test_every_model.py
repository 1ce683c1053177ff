"""Each kind of shipped model, slimmed, through every command, with the flags covered in pairs."""

from itertools import combinations, product

import pytest

import swin_dense as sd
from tests.support.tiny import write_class_folders

MODELS = (
    *("mask_rcnn_lite_swin_t_coco", "faster_rcnn_swin_t_coco", "cascade_mask_rcnn_swinv2_t_coco"),
    *("htcpp_swin_b_coco", "atss_swin_t_coco", "sparse_rcnn_swin_t_coco", "dino_swin_t_coco"),
    *("mask2former_swin_t_coco", "mask2former_swin_t_ade20k", "upernet_swin_mixer_t_ade20k"),
    *("swin_t_imagenet", "grounding_dino_swin_t_coco"),
)
# Each flag with its two values. A model runs twice, and the second run takes the other values.
FLAGS = {
    "size": (dict(image_size=45), dict(tile=64)),
    "recipe": (dict(recipe="paper"), dict(recipe="finetune")),
    "length": (dict(iters=1), dict(epochs=1)),
    "amp": ({}, dict(amp="bf16")),
    "ema": ({}, dict(ema=True, layer_decay=0.9)),
    "accumulate": (dict(batch_size=4), dict(batch_size=2, accumulate=2)),
    "flips": (dict(augment="vflip"), dict(no_flip=True)),
    "watch": (dict(freeze=1), dict(val_loss=True, patience=5)),
    "tta": (False, True),
}
CELLS = [
    (
        model,
        {
            flag: (bin(row & (column + 1)).count("1") + second) % 2
            for column, flag in enumerate(FLAGS)
        },
    )
    for (row, model), second in product(enumerate(MODELS), (0, 1))
]
# What is refused, and the word that the refusal must hold.
NOT_EXPORTED = ("htcpp", "sparse", "dino", "grounding", "mask2former")
WITHOUT_TTA = ("swin_t_imagenet",)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    from swin_dense.demo.shapes import write_shapes

    folder = tmp_path_factory.mktemp("every")
    return write_shapes(folder / "shapes", train=4, val=1, side=48), write_class_folders(
        folder / "classes"
    )


def test_every_pair_of_values_is_tried():
    for first, second in combinations(FLAGS, 2):
        assert len({(chosen[first], chosen[second]) for _, chosen in CELLS}) == 4, (first, second)


@pytest.mark.parametrize(
    ("name", "chosen"), CELLS, ids=[f"{m}-{''.join(map(str, c.values()))}" for m, c in CELLS]
)
def test_a_cell_works_or_is_refused_by_name(name, chosen, data, tiny_config, tmp_path):
    config, folder, classifies = tiny_config(name), tmp_path / "run", name.endswith("imagenet")
    values = {flag: FLAGS[flag][index] for flag, index in chosen.items()}
    tta = values.pop("tta")
    flags = {key: value for each in values.values() for key, value in each.items()}
    flags.update(data=data[classifies], work_dir=folder, seed=0)
    if classifies and "tile" in flags:
        with pytest.raises(sd.UserError, match="`tile` is for"):
            sd.train(config, **flags)
        flags["image_size"] = flags.pop("tile")

    first = sd.train(config, **flags)
    longer = {unit: 2 for unit in ("iters", "epochs") if unit in flags}
    run = sd.train(config, work_dir=folder, resume=True, ema=flags.get("ema", False), **longer)
    assert run.last != first.last and run.plan.length.steps == 2 * first.plan.length.steps
    assert (run.plan.image_size, run.plan.tile) == (first.plan.image_size, first.plan.tile)

    if tta and name in WITHOUT_TTA:
        with pytest.raises(sd.UserError, match="`tta` needs"):
            sd.evaluate(folder, tta=True)
        tta = False
    tested = sd.evaluate(folder, tta=tta)
    assert tested.checkpoint == run.checkpoint and tested.scores.keys() == run.scores.keys() - {
        "val_loss"
    }
    assert tta or tested.scores.items() <= run.scores.items()
    image = min(data[classifies].glob("val/**/*.png"))
    assert sd.Predictor(folder, tta=tta)(image).class_names == run.plan.classes

    if chosen["size"]:  # once for each model
        return
    if name.startswith(NOT_EXPORTED):
        with pytest.raises(sd.UserError, match="cannot be exported"):
            sd.export(folder, tmp_path / "model.onnx")
        assert not (tmp_path / "model.onnx").exists()
    else:
        assert (
            sd.Predictor(sd.export(folder, tmp_path / "model.onnx").path)(image).class_names
            == run.plan.classes
        )
