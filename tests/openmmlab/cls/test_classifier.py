import numpy as np
import pytest
import torch
from mmengine.registry import DATASETS
from PIL import Image
from skimage import data as photos
from torchvision import transforms

from swin_dense.checkpoints import read_checkpoint
from swin_dense.errors import DataError
from swin_dense.plan.model_loading import load_model_weights
from tests.configs.models import batch_of, build, config, slimmed
from tests.support.device import DEVICE, on_device

HUB_ID = "microsoft/swin-tiny-patch4-window7-224"
CAT = photos.chelsea()


def model_input(cfg, model, image):
    batch = batch_of(cfg, cfg.test_dataloader.dataset.pipeline, [dict(img=image)])
    return model.data_preprocessor(batch)["inputs"]


@pytest.mark.hub
@torch.no_grad()
def test_real_weights_give_transformers_logits():
    from transformers import SwinForImageClassification

    theirs = SwinForImageClassification.from_pretrained(HUB_ID).eval()
    cfg = config("swin_t_imagenet")
    ours = build(cfg)
    load_model_weights(ours, read_checkpoint(HUB_ID), fine_tune=False)
    image = model_input(cfg, ours, CAT)
    logits = ours(image)
    torch.testing.assert_close(logits, theirs(image).logits, atol=1e-4, rtol=0)
    assert "cat" in theirs.config.id2label[int(logits.argmax())]


@pytest.mark.parametrize(
    ("name", "official"),
    [
        ("swin_t_imagenet", [transforms.Resize(256, Image.BICUBIC), transforms.CenterCrop(224)]),
        ("swin_l_22k_384_imagenet", [transforms.Resize((384, 384), Image.BICUBIC)]),
    ],
)
def test_test_images_are_prepared_as_officially(name, official):
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = transforms.Compose([*official, transforms.ToTensor(), normalise])
    cfg = slimmed(name)
    (image,) = model_input(cfg, build(cfg), CAT)
    grey_level = 1 / 57
    torch.testing.assert_close(image, expected(Image.fromarray(CAT)), atol=2 * grey_level, rtol=0)


@pytest.mark.parametrize("image", [CAT, CAT[:1, :1], np.full((9, 30, 5), 40_000, np.uint16)])
def test_training_pipeline_takes_any_image(image):
    cfg = config("swin_t_imagenet")
    pipeline = cfg.train_dataloader.dataset.pipeline
    pipeline[0].bands = bands = image.shape[2]
    torch.manual_seed(0)
    batch = batch_of(cfg, pipeline, [dict(img=image, gt_label=3)] * 8)
    assert {tuple(crop.shape) for crop in batch["inputs"]} == {(bands, 224, 224)}
    assert batch["data_samples"][0].gt_label.tolist() == [3]
    if bands == 5:
        assert torch.stack(batch["inputs"]).sub(40_000).abs().max() < 1


def test_blended_labels_follow_the_pixels():
    cfg = slimmed("swin_t_imagenet")
    cfg.model.train_cfg.erase_prob = 0.0
    augment = build(cfg).augment
    images = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 3, 32, 32)
    seen = set()
    for _ in range(20):
        blended, targets = augment(images, torch.arange(2))
        torch.testing.assert_close(blended.mean(dim=(1, 2, 3)), targets[:, 1])
        seen.add("mixup" if len(blended[0].unique()) == 1 else "cutmix")
    assert seen == {"mixup", "cutmix"}


@pytest.mark.parametrize("device", ["cpu", DEVICE])
@on_device
def test_a_quarter_of_images_are_erased(device):
    cfg = slimmed("swin_t_imagenet")
    cfg.model.train_cfg.update(mixup_alpha=0, cutmix_alpha=0)
    images = torch.zeros(400, 3, 16, 16).to(device)
    erased = build(cfg).augment(images, torch.zeros(400).long().to(device))[0].cpu()
    assert 70 < erased.flatten(1).any(dim=1).sum() < 130


def test_erasing_is_torchvisions():
    cfg = slimmed("swin_t_imagenet")
    cfg.model.train_cfg.update(mixup_alpha=0, cutmix_alpha=0)
    augment, images = build(cfg).augment, torch.zeros(20, 3, 16, 16)
    torch.manual_seed(0)
    erased, _ = augment(images, torch.zeros(20).long())
    torch.manual_seed(0)
    expected = torch.stack(list(map(transforms.RandomErasing(0.25, value="random"), images)))
    assert expected.any() and torch.equal(erased, expected)


def validation_set(root, *files):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(CAT[:9, :9]).save(root / file)
    settings = config("swin_t_imagenet").val_dataloader.dataset
    return DATASETS.build(dict(settings, data_root=str(root)))


@pytest.mark.parametrize(
    "others", [["val/n01/a.JPEG"], ["train/n02/a.JPEG", "train/n01/a.JPEG"]], ids=["val", "train"]
)
def test_the_configs_own_dataset_numbers_classes_as_training_does(tmp_path, others):
    dataset = validation_set(tmp_path, "val/n02/a.JPEG", *others)
    assert dataset.metainfo["classes"] == ["n01", "n02"]
    sample = dataset[len(dataset) - 1]["data_samples"]
    assert "n02" in sample.img_path and sample.gt_label.tolist() == [1]


@pytest.mark.parametrize(
    ("file", "cause"), [("val/a.JPEG", "sorted first"), ("val/n03/a.JPEG", "n03 is not one of")]
)
def test_the_configs_own_dataset_refuses_images_of_no_known_class(tmp_path, file, cause):
    with pytest.raises(DataError, match=cause):
        validation_set(tmp_path, "train/n01/a.JPEG", file)
