"""An exported file through `Predictor`, against its checkpoint."""

import json
import re
import sys
import tarfile
from functools import cache
from importlib.metadata import packages_distributions, requires

import numpy as np
import onnx
import onnxruntime
import pytest
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope
from PIL import Image
from pycocotools import mask as coco_mask

import swin_dense as sd
from swin_dense.config.pipelines import set_image_size
from swin_dense.inference.exported_model import resizer_for
from swin_dense.inference.onnx_files import choose_runtime_device
from tests.exporting.models import tiny_model
from tests.inference.models import CLASSES, photo, save
from tests.support.command import run_python
from tests.support.tiny import RECIPES

PHOTOS = [photo(203, 311), photo(40, 31, seed=1), photo(203, 311, seed=2), photo(1, 500)]
V2_AND_MIXER = {
    "detection": "mask_rcnn_swinv2_t_coco",
    "segmentation": "upernet_swin_mixer_t_ade20k",
    "classification": "swinv2_t_imagenet",
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """`exported(task)` is a checkpoint and its file."""

    @cache
    def export(task):
        cfg, model = tiny_model(V2_AND_MIXER[task], {"backbone.depths": [2, 1, 1, 1]})
        set_image_size(cfg, 64)
        folder = tmp_path_factory.mktemp(task)
        validation = dict(score_thr=0.4, per_class={CLASSES[0]: dict(score_thr=0.02)})
        checkpoint = save(cfg, folder / "model.pth", model, validation=validation)
        return checkpoint, sd.export(checkpoint, folder / "model.onnx").path

    return export


def assert_same(found, wanted):
    assert (found.height, found.width) == (wanted.height, wanted.width)
    assert found.class_names == wanted.class_names
    if isinstance(wanted, sd.Segmentation):
        assert np.mean(found.label_map == wanted.label_map) > 0.999
        return
    np.testing.assert_allclose(found.scores, wanted.scores, atol=2e-3)
    if isinstance(wanted, sd.Detections) and len(wanted):
        gaps = np.abs(wanted.boxes[:, None] - found.boxes).max(axis=2)
        gaps += wanted.labels[:, None] != found.labels
        assert gaps.min(axis=1).max() < 0.01
        for mask, twin in zip(wanted.masks, found[gaps.argmin(axis=1)].masks, strict=True):
            either, both = (coco_mask.area(coco_mask.merge([mask, twin], x)) for x in (False, True))
            assert either - both <= max(1, either / 100)  # a pixel may lie on the threshold


@pytest.mark.parametrize(
    ("task", "keywords"),
    [
        ("classification", {}),
        ("segmentation", {}),
        ("segmentation", dict(tile=192)),
        ("detection", dict(max_dets=130, score_thr=0.01)),
        ("detection", dict(tile=192, max_dets=5, score_thr=0.05)),
        ("detection", dict(max_dets=4, nms_iou=0.1, image_size=96, score_thr="per-class")),
    ],
    ids=str,
)
def test_it_gives_the_checkpoints_results(exported, task, keywords):
    checkpoint, file = (sd.Predictor(path, **keywords) for path in exported(task))
    photos = PHOTOS[:1] if "tile" in keywords else PHOTOS
    results = list(file.predict(photos, batch_size=2))
    for found, image in zip(results, photos, strict=True):
        assert_same(found, checkpoint(image))
    if task == "detection":
        assert len(results[0]) == keywords["max_dets"]
        by_class = dict(zip(CLASSES, (0.02, 0.4, 0.4), strict=True))
        assert results[0].threshold == (
            by_class if "nms_iou" in keywords else keywords["score_thr"]
        )
    if task == "segmentation":
        assert len(results[0].areas) > 1
    if "tile" not in keywords:
        vector = checkpoint.embed(PHOTOS[0])
        np.testing.assert_allclose(file.embed(PHOTOS[0]), vector, atol=1e-3)
        assert vector @ vector == pytest.approx(1) and vector @ file.embed(PHOTOS[1]) < 0.999


@pytest.mark.parametrize("task", RECIPES)
def test_the_releases_files_still_run(task, pytestconfig, tmp_path):
    with tarfile.open(pytestconfig.rootpath / f"tests/release/format_1/{task}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    image = tmp_path / json.loads((tmp_path / "expected.json").read_text())["image"]
    larger = Image.open(image).resize((301, 257))
    file, checkpoint = (
        sd.Predictor(tmp_path / name, score_thr=0.05) for name in ("model.onnx", "run")
    )
    assert_same(found := file(larger), checkpoint(larger))
    assert task != "detection" or coco_mask.area(found.masks).sum() > 1000
    with pytest.raises(sd.UserError, match="16-bit"):
        file(photo().astype(np.uint16))


@pytest.mark.parametrize(
    "step",
    [
        dict(type="Resize", scale=(100, 37), keep_ratio=True),
        dict(type="Resize", scale=(30, 45), interpolation="bicubic"),
        dict(type="Resize", scale_factor=1.3, keep_ratio=True, interpolation="area"),
        dict(type="CentralAreaCrop", crop_size=(31, 44)),
        dict(type="CentralAreaCrop", crop_size=(40, 24), fraction=None),
    ],
    ids=str,
)
def test_resizing_is_the_pipelines(step):
    with DefaultScope.overwrite_default_scope("mmdet"):
        pipeline = Compose([step])
    deep = np.dstack([photo(90, 61), photo(90, 61, seed=1)]).astype(np.float32) * 7
    for pixels in (*PHOTOS[1:], photo(64, 77)[..., :1].copy(), deep):
        wanted = np.atleast_3d(pipeline(dict(img=pixels))["img"]).astype(float)
        found = resizer_for(json.loads(json.dumps(step)))(pixels)
        rounding = 2 if pixels.dtype == np.uint8 and step["type"] != "Resize" else 0.02
        np.testing.assert_allclose(found, wanted, atol=rounding)


@pytest.mark.parametrize("kind", [0, 1], ids=["checkpoint", "ONNX"])
def test_reaching_the_limit_is_said_once(exported, kind, caplog):
    path = exported("detection")[kind]
    sd.Predictor(path, score_thr=1)(photo())
    sd.Predictor(path, score_thr=0, max_dets=3)(photo())
    assert "limit" not in caplog.text
    list(sd.Predictor(path, score_thr=0, nms_iou=0.99).predict([photo(), photo(seed=1)]))
    assert caplog.text.count("reached the model's limit") == 1


def test_files_that_cannot_be_used_are_named(exported, tmp_path):
    _, file = exported("classification")

    def edited(**metadata):
        model = onnx.load(file)
        onnx.helper.set_model_props(model, metadata)
        return model.SerializeToString()

    for content, cause in [
        (file.read_bytes()[:5000], "damaged"),
        (b"", "not written by"),
        (edited(), "lost its metadata"),
        (edited(task="backbone", test_steps="[]", author="Me"), "backbone alone"),
        (edited(task="classification", test_steps='[{"type": "Pad"}]'), "'Pad'"),
    ]:
        (tmp_path / "m.onnx").write_bytes(content)
        with pytest.raises(sd.UserError, match=rf"m\.onnx.*{cause}"):
            sd.Predictor(tmp_path / "m.onnx")
    for keywords in (
        dict(device="mps"),
        dict(tta=True),
        dict(amp=True),
        dict(config="swin_t_imagenet"),
    ):
        with pytest.raises(sd.UserError, match=next(iter(keywords))):
            sd.Predictor(file, **keywords)


def test_cuda_is_never_the_cpu_in_silence(exported, monkeypatch):
    """This runtime has no CUDA, so it falls back as one whose libraries are missing does."""
    _, file = exported("classification")
    loaded = []
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", providers.copy)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: loaded.append(True))
    with pytest.raises(sd.UserError, match="cannot use cuda:1"):
        sd.Predictor(file, device="cuda:1")
    assert loaded and sd.Predictor(file).description.startswith("cpu")
    model = onnx.load(file)
    assert choose_runtime_device(None, model) == "cuda:0"
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))  # as int8 files do
    assert choose_runtime_device(None, model) == "cpu"


def manual(pytestconfig, language):
    text = (pytestconfig.rootpath / "docs/export.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def with_dependencies(names):
    needs = (need for name in names for need in requires(name) or () if "extra ==" not in need)
    needed = {re.match(r"[\w-]+", need)[0] for need in needs if ";" not in need}
    return {*names, *(with_dependencies(needed) if needed else ())}


def test_the_command_needs_only_the_packages_that_the_manual_lists(
    exported, pytestconfig, tmp_path
):
    (install,) = (block for block in manual(pytestconfig, "sh") if "--no-deps" in block)
    listed = re.search(r"pip install (onnx.*)", install)[1].replace("-headless", "").split()
    listed = {name.lower().replace("_", "-") for name in with_dependencies(listed)}
    absent = [
        module
        for module, packages in packages_distributions().items()
        if listed.isdisjoint(name.lower().replace("_", "-") for name in packages)
        and module not in ("swin_dense", "cv2", *sys.stdlib_module_names)
    ]
    assert {"torch", "mmengine", "scipy"} < set(absent)
    Image.fromarray(PHOTOS[0]).save(tmp_path / "a.jpg")
    files = [str(exported(task)[1]) for task in RECIPES]
    program = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
from swin_dense.cli import main
for number, file in enumerate({files}):
    assert main(["predict", file, "a.jpg", "--out", str(number)]) == 0
"""
    run_python("-c", program, cwd=tmp_path, env=dict(PYTHONPATH=str(pytestconfig.rootpath)))
    (entry,) = json.loads((tmp_path / "0/predictions.json").read_bytes())["images"]
    assert {found["class"] for found in entry["detections"]} <= set(CLASSES)
    assert len(list(tmp_path.glob("*/pictures/a.jpg"))) == 3


def test_a_checkpoint_starts_without_the_large_libraries_that_are_installed(
    exported, pytestconfig, tmp_path
):
    Image.fromarray(PHOTOS[1]).save(tmp_path / "a.jpg")
    program = f"""
import sys
del sys.modules["transformers"], sys.modules["timm"]  # which the tests' commands do not see
from swin_dense.cli import main
assert main(["predict", {str(exported("classification")[0])!r}, "a.jpg", "--out", "out"]) == 0
assert not {{"transformers", "timm"}} & sys.modules.keys()
"""
    run_python("-c", program, cwd=tmp_path, env=dict(PYTHONPATH=str(pytestconfig.rootpath)))


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_the_manuals_standalone_examples(task, exported, pytestconfig, tmp_path, monkeypatch):
    checkpoint, file = exported(task)
    shared, *examples = (x for x in manual(pytestconfig, "python") if "swin_dense" not in x)
    (tmp_path / "model.onnx").symlink_to(file)
    Image.fromarray(photo(100, 131)).save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    exec(shared + examples[task == "segmentation"], shown := {})
    wanted = sd.Predictor(checkpoint)("photo.jpg")
    if task == "segmentation":
        assert np.mean(shown["label_map"] == wanted.label_map) > 0.999
        return
    assert 0 < len(wanted) < 100 and shown["names"] == wanted.names
    np.testing.assert_allclose(shown["boxes"], wanted.boxes, atol=0.01)
    masks = np.array([wanted.mask(index) for index in range(len(wanted))])
    assert (masks & shown["masks"]).sum() > 0.7 * (masks | shown["masks"]).sum()
