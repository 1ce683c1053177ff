"""Where the published weights are: each shipped config's whole model."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import WeightsError
from ..shipped import shipped_configs

RELEASES = "https://github.com/SwinTransformer/storage/releases/download"
_OPENMMLAB = "https://download.openmmlab.com"
_EXPLICIT = "published:"  # before a config's name: even where a folder has that name too


@dataclass(frozen=True)
class Published:
    source: str  # a URL or a hub id
    publisher: str
    licence: str  # of the repository that it was published in
    dataset: str
    score: str  # the publisher's own, on the validation set
    sha256: str = ""  # the start of it, where it is known


def _authors(file: str, dataset: str, score: str) -> Published:
    licence = "MIT" if dataset == "ImageNet-1K" else "Apache-2.0"
    return Published(f"{RELEASES}/{file}.pth", "the Swin authors", licence, dataset, score)


def _hub(name: str, score: str, sha256: str = "") -> Published:
    return Published(f"microsoft/{name}", "Microsoft", "Apache-2.0", "ImageNet-1K", score, sha256)


def _openmmlab(folder: str, config: str, stamp: str, score: str) -> Published:
    """A stamp ends in the start of the file's SHA-256."""
    dataset = "COCO" if folder.startswith("mmdetection") else "ADE20K"
    dataset += " panoptic" * config.endswith("panoptic")
    address = f"{_OPENMMLAB}/{folder}/{config}/{config}_{stamp}.pth"
    return Published(address, "OpenMMLab", "Apache-2.0", dataset, score, stamp[-8:])


def _grounding_dino(size: str, score: str) -> Published:
    source = f"IDEA-Research/grounding-dino-{size}"
    return Published(source, "IDEA Research", "Apache-2.0", "COCO", score)


def _rcnn(file: str, box: float, mask: float) -> Published:
    return _authors(file, "COCO", f"{box} box AP, {mask} mask AP")


def _upernet(size: str, miou: float) -> Published:
    return _authors(f"v1.0.1/upernet_swin_{size}_patch4_window7_512x512", "ADE20K", f"{miou} mIoU")


PUBLISHED = {
    "mask_rcnn_swin_t_1x_coco": _rcnn("v1.0.3/mask_rcnn_swin_tiny_patch4_window7_1x", 43.7, 39.8),
    "mask_rcnn_swin_t_coco": _rcnn("v1.0.2/mask_rcnn_swin_tiny_patch4_window7", 46.0, 41.6),
    "mask_rcnn_swin_s_coco": _rcnn("v1.0.2/mask_rcnn_swin_small_patch4_window7", 48.5, 43.3),
    "cascade_mask_rcnn_swin_t_coco": _rcnn(
        "v1.0.2/cascade_mask_rcnn_swin_tiny_patch4_window7", 50.4, 43.7
    ),
    "cascade_mask_rcnn_swin_s_coco": _rcnn(
        "v1.0.2/cascade_mask_rcnn_swin_small_patch4_window7", 51.9, 45.0
    ),
    "cascade_mask_rcnn_swin_b_coco": _rcnn(
        "v1.0.2/cascade_mask_rcnn_swin_base_patch4_window7", 51.9, 45.0
    ),
    "mask2former_swin_t_coco": _openmmlab(
        "mmdetection/v3.0/mask2former",
        "mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco",
        "20220508_091649-01b0f990",
        "47.7 box AP, 44.7 mask AP",
    ),
    "mask2former_swin_s_coco": _openmmlab(
        "mmdetection/v3.0/mask2former",
        "mask2former_swin-s-p4-w7-224_8xb2-lsj-50e_coco",
        "20220504_001756-c9d0c4f2",
        "49.3 box AP, 46.1 mask AP",
    ),
    "mask2former_swin_t_coco_panoptic": _openmmlab(
        "mmdetection/v3.0/mask2former",
        "mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco-panoptic",
        "20220326_224553-3ec9e0ae",
        "53.4 PQ",
    ),
    "mask2former_swin_l_coco_panoptic": _openmmlab(
        "mmdetection/v3.0/mask2former",
        "mask2former_swin-l-p4-w12-384-in21k_16xb1-lsj-100e_coco-panoptic",
        "20220407_104949-82f8d28d",
        "57.6 PQ",
    ),
    "dino_swin_l_coco": _openmmlab(
        "mmdetection/v3.0/dino",
        "dino-5scale_swin-l_8xb2-12e_coco",
        "20230228_072924-a654145f",
        "57.2 box AP",
    ),
    "grounding_dino_swin_t_coco": _grounding_dino("tiny", "48.4 box AP (zero-shot)"),
    "grounding_dino_swin_b_coco": _grounding_dino("base", "56.7 box AP"),
    "upernet_swin_t_ade20k": _upernet("tiny", 44.51),
    "upernet_swin_s_ade20k": _upernet("small", 47.64),
    "upernet_swin_b_ade20k": _upernet("base", 48.13),
    # The authors released none, and the hub's has window 12.
    "upernet_swin_b_22k_ade20k": _openmmlab(
        "mmsegmentation/v0.5/swin",
        "upernet_swin_base_patch4_window7_512x512_160k_ade20k_pretrain_224x224_22K",
        "20210526_211650-762e2178",
        "50.13 mIoU (with 512-pixel crops)",
    ),
    "mask2former_swin_t_ade20k": _openmmlab(
        "mmsegmentation/v0.5/mask2former",
        "mask2former_swin-t_8xb2-160k_ade20k-512x512",
        "20221203_234230-7d64e5dd",
        "48.66 mIoU",
    ),
    "mask2former_swin_l_ade20k": _openmmlab(
        "mmsegmentation/v0.5/mask2former",
        "mask2former_swin-l-in22k-384x384-pre_8xb2-160k_ade20k-640x640",
        "20221203_235933-7120c214",
        "56.01 mIoU",
    ),
    "swin_t_imagenet": _hub("swin-tiny-patch4-window7-224", "81.2 top-1", "a941acf68a76b365"),
    "swin_s_imagenet": _hub("swin-small-patch4-window7-224", "83.2 top-1"),
    "swin_b_imagenet": _authors("v1.0.0/swin_base_patch4_window7_224", "ImageNet-1K", "83.5 top-1"),
    "swin_l_22k_384_imagenet": _authors(
        "v1.0.0/swin_large_patch4_window12_384_22kto1k", "ImageNet-1K", "87.3 top-1"
    ),
    "swinv2_t_imagenet": _hub("swinv2-tiny-patch4-window8-256", "81.8 top-1"),
    "swin_mixer_t_imagenet": _authors(
        "v1.0.5/swin_mlp_tiny_c24_patch4_window8_256", "ImageNet-1K", "79.4 top-1"
    ),
}

_COCO_STUFF = (
    "banner, blanket, bridge, cardboard, counter, curtain, door-stuff, floor-wood, flower, fruit, "
    "gravel, house, light, mirror-stuff, net, pillow, platform, playingfield, railroad, river, "
    "road, roof, sand, sea, shelf, snow, stairs, tent, towel, wall-brick, wall-stone, wall-tile, "
    "wall-wood, water-other, window-blind, window-other, tree-merged, fence-merged, "
    "ceiling-merged, sky-other-merged, cabinet-merged, table-merged, floor-other-merged, "
    "pavement-merged, mountain-merged, grass-merged, dirt-merged, paper-merged, "
    "food-other-merged, building-other-merged, rock-merged, wall-other-merged, rug-merged"
)
_ADE20K = (
    "wall, building, sky, floor, tree, ceiling, road, bed, windowpane, grass, cabinet, sidewalk, "
    "person, earth, door, table, mountain, plant, curtain, chair, car, water, painting, sofa, "
    "shelf, house, sea, mirror, rug, field, armchair, seat, fence, desk, rock, wardrobe, lamp, "
    "bathtub, railing, cushion, base, box, column, signboard, chest of drawers, counter, sand, "
    "sink, skyscraper, fireplace, refrigerator, grandstand, path, stairs, runway, case, "
    "pool table, pillow, screen door, stairway, river, bridge, bookcase, blind, coffee table, "
    "toilet, flower, book, hill, bench, countertop, stove, palm, kitchen island, computer, "
    "swivel chair, boat, bar, arcade machine, hovel, bus, towel, light, truck, tower, chandelier, "
    "awning, streetlight, booth, television receiver, airplane, dirt track, apparel, pole, land, "
    "bannister, escalator, ottoman, bottle, buffet, poster, stage, van, ship, fountain, "
    "conveyer belt, canopy, washer, plaything, swimming pool, stool, barrel, basket, waterfall, "
    "tent, bag, minibike, cradle, oven, ball, food, step, tank, trade name, microwave, pot, "
    "animal, bicycle, lake, dishwasher, screen, blanket, sculpture, hood, sconce, vase, "
    "traffic light, tray, ashcan, fan, pier, crt screen, plate, monitor, bulletin board, shower, "
    "radiator, glass, clock, flag"
)


def published_source(config: str | os.PathLike[str]) -> str:
    """The source that the word `published` stands for, beside this config's name or file."""
    name = Path(config).stem
    if name not in shipped_configs():
        raise WeightsError(
            f"{config} is not a shipped config, so it has no published weights. Write the name of "
            "a shipped config, such as mask_rcnn_swin_t_coco, in place of `published`."
        )
    published_model(name)
    return _EXPLICIT + name


def published_config(source: object) -> Path | None:
    """The shipped config that a source of weights names, unless a file or folder has that name."""
    if not isinstance(source, str) or os.path.exists(source):  # noqa: PTH110 (as for long URLs)
        return None
    return shipped_configs().get(source.removeprefix(_EXPLICIT))


def published_model(name: str) -> Published:
    if name not in PUBLISHED:
        dataset = name.rpartition("_")[2]
        others = ", ".join(other for other in PUBLISHED if other.endswith(dataset))
        raise WeightsError(
            f"No published weights are known for {name}. Train it, or take one of: {others}."
        )
    return PUBLISHED[name]


def published_classes(path: Path) -> list[str] | None:
    """For a published file, cached or fetched by hand. Not all of them name their classes."""
    names = (path.name, path.name.partition("-")[2])  # the cache puts a digest in front
    datasets = [p.dataset for p in PUBLISHED.values() if Path(p.source).name in names]
    if not datasets:
        return None
    if datasets[0] == "ADE20K":
        return _ADE20K.split(", ")

    from torchvision import models

    if datasets[0].startswith("COCO"):
        categories = models.detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
        things = [name for name in categories if name not in ("__background__", "N/A")]
        return things if datasets[0] == "COCO" else things + _COCO_STUFF.split(", ")
    return list(models.Swin_T_Weights.IMAGENET1K_V1.meta["categories"])
