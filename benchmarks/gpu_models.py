"""What each shipped model would cost a GPU, beside upstream's. Counted: nothing runs on one.

python -m benchmarks.gpu_models [CONFIG ...] [--dtype bf16] [--full-width]

A model is counted in two parts, each for a training step on two images and for one prediction.

backbone   at its full size, on `meta`, at 800x1216, 512x512 or the classifier's crop. Upstream's
           is mmdet's or mmseg's; for V2, torchvision's. The Mixer has none installed.
the rest   reads values, so it runs on real CPU tensors that take the accelerator's forms: the
           slimmed model at 128x160, both sides on the same weights and backbone features. A
           prediction ends with its masks as RLE on the host, where a metric needs them. A
           classifier reads none, and runs on `meta`.

Both sides have our repairs to OpenMMLab, and our stand-ins for mmcv's compiled ops.
"""

import argparse
import copy
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any
from unittest import mock

import torch
from mmengine.config import Config
from mmengine.registry import MODELS
from torch import nn

from benchmarks import backbone_counts, gpu_counter, measure, model_pairs
from benchmarks.gpu_counter import Counts
from swin_dense.backbone.options import SIZES
from swin_dense.config.files import load_config
from swin_dense.config.pipelines import set_image_size
from swin_dense.config.slim import slim
from swin_dense.openmmlab.det.masks import as_rles
from swin_dense.shipped import shipped_configs
from swin_dense.tasks import task_for

CPU, META = torch.device("cpu"), torch.device("meta")
SMALL = (128, 160)
MEASURES = ("launches", "bytes", "syncs", "uploads")
PHASES = {"training": True, "prediction": False}
Compared = dict[str, list[Counts]]  # for each phase, ours and then upstream's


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


def count_the_rest(cfg: Config, dtype: Any = torch.float32) -> Compared:
    """Everything from the loader's batch to the gradients or the result, less the backbone."""
    cfg = copy.deepcopy(cfg)
    set_image_size(cfg, SMALL[0])
    compared: Compared = {phase: [] for phase in PHASES}
    device = META if task_for(cfg).name == "classification" else CPU
    pair = model_pairs.pair_of(cfg, SMALL, device, images=2, own_backbone=False)
    single = model_pairs.ModelPair(None, None, {key: x[:1] for key, x in pair.batch.items()})
    for phase, train in reversed(PHASES.items()):  # training changes the norms' statistics
        data = copy.deepcopy((pair if train else single).batch)
        with torch.no_grad():
            maps = pair.ours.backbone(pair.ours.data_preprocessor(data, train)["inputs"])
        for model in (pair.ours, pair.upstream):
            features = tuple(level.contiguous().clone().requires_grad_(train) for level in maps)
            model.train(train)
            torch.manual_seed(0)
            with (
                mock.patch.object(model.backbone, "forward", return_value=features),
                _pasting_as_on_a_gpu(),
                gpu_counter.counting(model) as counts,
                gpu_counter.autocast(device, dtype),
            ):
                if train:
                    pair.train_step(model)
                elif "masks" in (found := single.predict(model).get("pred_instances", ())):
                    as_rles(found.masks)
            compared[phase].append(counts)
    return compared


@contextmanager
def _pasting_as_on_a_gpu() -> Iterator[None]:
    """On the CPU mmdet pastes masks one by one, which would count unfairly against it."""
    from mmdet.models.roi_heads.mask_heads import fcn_mask_head

    name, on_cpu = "_predict_by_feat_single", "device.type == 'cpu'"
    source = textwrap.dedent(inspect.getsource(getattr(fcn_mask_head.FCNMaskHead, name)))
    assert on_cpu in source
    namespace = dict(vars(fcn_mask_head))
    exec(source.replace(on_cpu, "False"), namespace)
    with mock.patch.object(fcn_mask_head.FCNMaskHead, name, namespace[name]):
        yield


def _input_size(cfg: Config) -> tuple[int, int]:
    sizes = {"detection": (800, 1216), "segmentation": (512, 512)}
    return sizes.get(task_for(cfg).name) or cfg.test_pipeline[1].crop_size


def _cell(measure: str, sides: list[Counts]) -> str:
    values = [getattr(counts, measure) for counts in sides]
    text = " / ".join(f"{x / 1e6:,.0f}" if measure == "bytes" else f"{x:,}" for x in values)
    return f"{text} MORE" if values[0] > values[-1] else text


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("configs", nargs="*", default=list(shipped_configs()), metavar="CONFIG")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--only", choices=("backbone", "the rest"))
    parser.add_argument("--full-width", action="store_true", help="do not slim the rest: minutes")
    args = parser.parse_args()
    dtype, rows = measure.DTYPES[args.dtype], []
    known: dict[str, Compared] = {}  # many configs share a part
    for name in args.configs:
        cfg = load_config(name)
        shape = {key: value for key, value in cfg.model.backbone.items() if key != "init_cfg"}
        backbone = (shape, cfg.default_scope, _input_size(cfg), dtype)
        if not args.full_width:
            slim(cfg)
        parts: dict[str, Any] = {
            "backbone": (repr(backbone), count_backbone, backbone),
            "the rest": (repr({**cfg.model, "backbone": None}), count_the_rest, (cfg, dtype)),
        }
        for part in [args.only] if args.only else parts:
            key, count, arguments = parts[part]
            known[key] = known.get(key) or count(*arguments)
            for phase, sides in known[key].items():
                rows.append([name, part, phase, *(_cell(what, sides) for what in MEASURES)])
    print("Ours / upstream's.")
    measure.print_table(["config", "part", "", "launches", "MB", "syncs", "uploads"], rows)


if __name__ == "__main__":
    main()
