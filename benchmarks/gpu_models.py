"""What each shipped model would cost a GPU, beside upstream's. Counted: nothing runs on one.

python -m benchmarks.gpu_models [CONFIG ...] [--dtype bf16] [--objects 7 60] [--size 800 1216]

A model is counted in two parts, each for a training step on two images and for one prediction.

backbone   at its full size, on `meta`, at 800x1216, 512x512 or the classifier's crop. Upstream's
           is mmdet's or mmseg's; for V2, torchvision's. The Mixer has none installed.
the rest   needs values, so it runs on the tests' mock device, from the backbone's maps to the
           gradients. Its layers are narrowed, which changes no count. A prediction ends with
           its result on the host, masks as RLE. A wait is a value or a size that the host reads,
           or an upload that blocks.

Both sides have our repairs to OpenMMLab, and our stand-ins for mmcv's compiled ops.
"""

import argparse
import copy
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
from mmengine.config import Config
from mmengine.registry import MODELS
from torch import nn

from benchmarks import backbone_counts, measure, model_pairs
from swin_dense.backbone.options import SIZES
from swin_dense.config.files import load_config
from swin_dense.config.pipelines import set_image_size
from swin_dense.config.slim import slim
from swin_dense.config.walk import nodes
from swin_dense.openmmlab.det.masks import as_rles
from swin_dense.shipped import shipped_configs
from swin_dense.tasks import task_for
from tests.support import device as mock_device

META = torch.device("meta")
SMALL = (128, 160)
PHASES = {"training": True, "prediction": False}
_DEPTHS = ("num_convs", "num_shared_convs", "stacked_convs")
Compared = dict[str, list[Any]]  # for each phase, our counts and then upstream's


def count_backbone(settings: dict, scope: str, size: tuple[int, int], dtype: Any) -> Compared:
    settings = {key: value for key, value in settings.items() if key != "init_cfg"}
    if dtype != torch.float32:  # the recomputation would not see the stand-in for autocast
        settings.pop("with_cp", None)
    with META:
        nets = [MODELS.build(settings)]
    if settings.get("variant") == "v2":
        nets.append(_torchvision_v2(settings).to(META))
    elif settings.get("variant") != "mixer":
        nets.append(MODELS.build(model_pairs.upstream_backbone(settings, scope)).to(META))
    compared: Compared = {phase: [] for phase in PHASES}
    for (phase, train), net in product(PHASES.items(), nets):
        net.train(train)
        compared[phase].append(backbone_counts.count(net, (1 + train, *size), dtype))
    return compared


def _torchvision_v2(settings: dict) -> nn.Module:
    """It has no output norms, and gives the last map alone: a little less work than ours."""
    from torchvision.models import swin_transformer as swin

    size = SIZES[settings["arch"]]
    return swin.SwinTransformer(
        [4, 4],
        size.embed_dims,
        list(size.depths),
        list(size.num_heads),
        [settings["window_size"]] * 2,
        stochastic_depth_prob=settings["drop_path_rate"],
        block=swin.SwinTransformerBlockV2,
        downsample_layer=swin.PatchMergingV2,
    ).features


def narrowed(cfg: Config) -> Config:
    """The slimmed config, with as many convolutions and samples as the real one."""
    narrow = copy.deepcopy(cfg)
    slim(narrow)
    for name in set(cfg.model) - {"backbone"}:
        for small, real in zip(nodes(narrow.model[name]), nodes(cfg.model[name]), strict=True):
            small.update({key: real[key] for key in (*_DEPTHS, "num") if key in real})
    return narrow


def count_the_rest(
    cfg: Config, dtype: Any = torch.float32, objects: int = 7, size: tuple[int, int] = SMALL
) -> Compared:
    """Needs the mock device. Each count is of a model's first call, with its caches empty."""
    cfg = copy.deepcopy(cfg)
    set_image_size(cfg, size[0])
    compared: Compared = {phase: [] for phase in PHASES}
    device = torch.device(mock_device.DEVICE)
    pair = model_pairs.pair_of(cfg, size, torch.device("cpu"), 2, False, objects)
    for (phase, train), model in product(reversed(PHASES.items()), (pair.ours, pair.upstream)):
        batch = copy.deepcopy({key: x[: 1 + train] for key, x in pair.batch.items()})
        data = model.to(device).train(train).data_preprocessor(batch, train)
        autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
        with torch.no_grad(), autocast:
            maps = tuple(level.requires_grad_(train) for level in model.backbone(data["inputs"]))
        if hasattr(model, "rpn_head"):
            model.rpn_head._last_grid = None  # as in training at many scales
        with (
            mock.patch.object(model.backbone, "forward", return_value=maps),
            torch.set_grad_enabled(train),
            mock_device.counting() as counts,
        ):
            with autocast:
                result = model(**data, mode="loss" if train else "predict")
            if train:
                model.parse_losses(result)[0].backward()
            else:
                _download(result[0])
        compared[phase].append(counts)
    return compared


def _download(sample: Any) -> None:
    if "pred_instances" in sample:
        found = sample.pred_instances
        torch.column_stack([found.bboxes, found.scores, found.labels]).cpu()
        as_rles(found.get("masks", ()))
    else:
        (sample.pred_sem_seg.data if "pred_sem_seg" in sample else sample.pred_score).cpu()


def _input_size(cfg: Config) -> tuple[int, int]:
    sizes = {"detection": (800, 1216), "segmentation": (512, 512)}
    return sizes.get(task_for(cfg).name) or cfg.test_pipeline[1].crop_size


def _cells(sides: list[Any]) -> list[str]:
    """Launches, megabytes and waits. The mock device counts no bytes."""
    if isinstance(sides[0], mock_device.Counts):
        columns = [[x.launches.total() for x in sides], [], [x.waits.total() for x in sides]]
    else:
        columns = [[x.launches for x in sides], [round(x.bytes / 1e6) for x in sides], []]
    return [" / ".join(f"{value:,}" for value in column) for column in columns]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    # Grounding DINO is compared with transformers' model, in its own benchmark.
    names = [name for name in shipped_configs() if not name.startswith("grounding")]
    parser.add_argument("configs", nargs="*", default=names, metavar="CONFIG")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--only", choices=("backbone", "the rest"))
    parser.add_argument("--objects", type=int, nargs="+", default=[7], help="in each image")
    parser.add_argument("--size", type=int, nargs=2, default=SMALL, help="of the rest's images")
    args = parser.parse_args()
    mock_device.install()
    dtype, rows = measure.DTYPES[args.dtype], []
    known: dict[str, Compared] = {}  # many configs share a part
    for name in args.configs:
        cfg, parts = load_config(name), {}
        if args.only != "the rest":
            shape = {key: value for key, value in cfg.model.backbone.items() if key != "init_cfg"}
            backbone = (shape, cfg.default_scope, _input_size(cfg), dtype)
            parts["backbone"] = repr(backbone), partial(count_backbone, *backbone)
        for objects in args.objects if args.only != "backbone" else ():
            rest = partial(count_the_rest, narrowed(cfg), dtype, objects, tuple(args.size))
            parts[f"the rest, {objects} objects"] = (
                repr(({**cfg.model, "backbone": 0}, objects)),
                rest,
            )
        for part, (key, count) in parts.items():
            known[key] = known.get(key) or count()
            rows += [[name, part, phase, *_cells(sides)] for phase, sides in known[key].items()]
    print("Ours / upstream's.")
    measure.print_table(["config", "part", "", "launches", "MB", "waits"], rows)


if __name__ == "__main__":
    main()
