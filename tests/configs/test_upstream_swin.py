"""Every distinct kind of Swin config that mmdet and mmseg ship, slimmed, with our backbone."""

import copy
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS
from mmengine.structures import InstanceData, PixelData

import swin_dense as sd
from benchmarks.grounding_dino import transformers, write_vocabulary
from swin_dense.config.families import family_of
from swin_dense.config.files import save_config
from swin_dense.config.model import predicts_masks, set_backbone_weights, set_num_classes
from swin_dense.config.slim import slim
from swin_dense.config.walk import nodes, type_name, value_at
from swin_dense.demo.shapes import write_shapes
from swin_dense.openmmlab.prompts import set_prompt
from tests.configs.models import scope_of
from tests.support.scenes import write_scenes

SIDE = 64
# Patterns for the configs that `train --data` refuses, with words of the refusal.
REFUSED = {
    "youtubevis": "Mask2FormerVideo",
    "levir": "pairs of images",
    "v3det/fcos": "force_grad_on_level",  # mmdet's own FPN lacks it
    "^(glip|grounding_dino)/(?!.*(fine|fun)tune)": "for prediction alone",
    "dod|flickr|odinw|refcoco|zeroshot|pretrain_all|goldg": r"joins \d+ datasets",
}


def types_in(settings):
    return frozenset(map(type_name, nodes(settings))) - {"", "Pretrained"}


def model_kind(cfg):
    switches = ("bbox_head.early_fuse", "test_cfg.panoptic_on", "backbone.in_channels")
    return types_in(cfg.model), *(value_at(cfg.model, key) for key in switches)


def run_kind(cfg):
    """`--data` replaces the datasets and the metrics, and keeps what is around them."""
    loaders = cfg.train_dataloader, cfg.val_dataloader
    joined = [any(len(node.get("datasets", ())) > 1 for node in nodes(each)) for each in loaders]
    replaced = types_in([{"type": node["type"]} for node in nodes(loaders) if "pipeline" in node])
    return model_kind(cfg), any(joined) or types_in(loaders) - replaced


@pytest.fixture(scope="module")
def upstream():
    found = {}
    for project in ("mmdet", "mmseg"):
        root = Path(find_spec(project).origin).with_name(".mim") / "configs"
        for file in sorted(root.rglob("*swin*.py")):
            cfg = Config.fromfile(file) if "_base_" not in file.parts else {}
            if "Swin" in str(value_at(cfg, "model.backbone.type")):
                found[str(file.relative_to(root))] = cfg
    assert len(found) == 120
    return found


@pytest.fixture(scope="module")
def slimmed(tmp_path_factory):
    berts = {width: tmp_path_factory.mktemp("bert") for width in (32, 768)}
    for width, folder in berts.items():
        sizes = dict(num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
        config = transformers.BertConfig(vocab_size=1100, hidden_size=width, **sizes)
        transformers.BertModel(config).save_pretrained(folder)
        write_vocabulary(folder, config.vocab_size)

    def slim_copy(cfg):
        cfg = copy.deepcopy(cfg)
        cfg.load_from, cfg.model.backbone.type = None, "SwinDense"
        set_backbone_weights(cfg.model, None)
        slim(cfg)
        # GLIP's fusion layers take BERT at its full width.
        bert = str(berts[768 if value_at(cfg.model, "bbox_head.early_fuse") else 32])
        for node in nodes([cfg.model, cfg.train_dataloader]):
            keys = [key for key, value in node.items() if value == "bert-base-uncased"]
            node.update(dict.fromkeys(keys, bert))
            if "lang_model_name" in node:
                node["num_dyhead_blocks"] = 1
            if type_name(node) == "DyHead":
                node["num_blocks"] = 1
        for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
            loader.update(num_workers=0, persistent_workers=False)
        return cfg

    return slim_copy


def first_of_each(configs, kind):
    return dict({kind(cfg): (name, cfg) for name, cfg in reversed(configs.items())}.values())


def labelled_batch(cfg):
    from mmdet.structures import DetDataSample, TrackDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmseg.structures import SegDataSample

    shape, channels = (SIDE, SIDE), cfg.model.backbone.get("in_channels", 3)
    meta = dict(img_shape=shape, ori_shape=shape, pad_shape=shape, scale_factor=(1.0, 1.0))
    image = torch.randint(0, 256, (channels, *shape), dtype=torch.uint8)
    labels = torch.zeros(1, *shape, dtype=torch.long)
    labels[:, 8:48, 8:48] = 1
    sample = (SegDataSample if cfg.default_scope == "mmseg" else DetDataSample)(metainfo=meta)
    sample.gt_sem_seg = PixelData(**{"data" if cfg.default_scope == "mmseg" else "sem_seg": labels})
    if cfg.default_scope == "mmdet":
        masks = BitmapMasks(labels.byte().numpy(), *shape)
        one = dict(labels=torch.tensor([1]), instances_ids=torch.tensor([0]))
        one |= dict(masks=masks) if predicts_masks(cfg) or "track_head" in cfg.model else {}
        sample.gt_instances = InstanceData(bboxes=torch.tensor([[8.0, 8, 48, 48]]), **one)
    if "track_head" in cfg.model:
        frames = [copy.deepcopy(sample) for _ in range(cfg.model.track_head.num_frames)]
        image, sample = (
            torch.stack([image] * len(frames)),
            TrackDataSample(video_data_samples=frames),
        )
    return dict(inputs=[image, image], data_samples=[sample, copy.deepcopy(sample)])


def test_every_kind_of_model_gives_a_loss_and_a_prediction(upstream, slimmed, subtests):
    for name, cfg in first_of_each(upstream, model_kind).items():
        with subtests.test(name), scope_of(cfg := slimmed(cfg)):
            torch.manual_seed(0)
            if "panoptic_head" not in cfg.model:
                set_num_classes(cfg.model, 2)
            for node in nodes(cfg.model):
                node.pop("force_grad_on_level", None)
            model = MODELS.build(cfg.model)
            model.init_weights()
            set_prompt(model, ["cat", "traffic light"])
            needed = family_of(cfg.model).needed_to_train
            if not needed or value_at(cfg.model, needed):
                losses = model(**model.data_preprocessor(labelled_batch(cfg), True), mode="loss")
                assert model.parse_losses(losses)[0].isfinite()
            count = 1 if "track_head" in cfg.model else 2
            batch = {key: values[:count] for key, values in labelled_batch(cfg).items()}
            with torch.no_grad():
                result = model.eval().test_step(batch)[0]
            result = result[0] if "track_head" in cfg.model else result
            assert any(key.startswith("pred_") for key in result.keys())  # noqa: SIM118


def test_every_kind_of_config_trains_on_data_or_is_refused(upstream, slimmed, subtests, tmp_path):
    shapes = write_shapes(tmp_path / "shapes", train=2, val=1, side=SIDE)
    write_scenes(scenes := tmp_path / "scenes", dict(train=2, val=1), side=SIDE)
    flags = dict(iters=1, batch_size=2, seed=0)
    for name, cfg in first_of_each(upstream, run_kind).items():
        with subtests.test(name):
            file, folder = tmp_path / Path(name).name, tmp_path / "run"
            save_config(slimmed(cfg), file)
            flags["data"] = scenes if value_at(cfg, "model.test_cfg.panoptic_on") else shapes
            flags["image_size"] = 24 if "ddq" in name else SIDE  # fewer tokens than queries
            shutil.rmtree(folder, ignore_errors=True)
            if words := next((w for part, w in REFUSED.items() if re.search(part, name)), None):
                with pytest.raises(sd.UserError, match=words):
                    sd.train(file, work_dir=folder, **flags)
                continue
            run = sd.train(file, work_dir=folder, **flags)
            # mmdet's text encoder opens files, so a checkpoint alone may not build it.
            predictor = sd.Predictor(folder, config=file if "language_model" in cfg.model else None)
            found = predictor(min(shapes.glob("val/**/*.png")))
            assert run.scores and found.class_names == run.plan.classes
