"""The recipes, as the paper and its repositories give them."""

import math

import pytest
import torch
from mmengine.hub import get_config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS

from benchmarks.model_pairs import upstream_backbone, upstream_heads
from swin_dense.config.walk import as_list, nodes
from swin_dense.shipped import shipped_configs
from tests.configs.models import build, config, scope_of, slimmed, step_of

DROP_PATH = {
    "mask_rcnn_swin_t_1x_coco": 0.1,
    "cascade_mask_rcnn_swin_b_coco": 0.3,
    "htc_swin_b_coco": 0.3,
    "grounding_dino_swin_b_coco": 0.3,
    "swin_s_imagenet": 0.3,
    "swin_b_imagenet": 0.5,
}
EPOCHS = {"mask_rcnn_swin_t_1x_coco": (8, 11, 12), "htcpp": (63, 69, 72)}
# The configs that upstream has too.
UPSTREAM = {
    "mask2former_swin_t_coco": "mmdet::mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco",
    "mask2former_swin_s_coco": "mmdet::mask2former/mask2former_swin-s-p4-w7-224_8xb2-lsj-50e_coco",
    "mask2former_swin_t_coco_panoptic": "mmdet::mask2former/"
    "mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco-panoptic",
    "mask2former_swin_l_coco_panoptic": "mmdet::mask2former/"
    "mask2former_swin-l-p4-w12-384-in21k_16xb1-lsj-100e_coco-panoptic",
    "dino_swin_l_coco": "mmdet::dino/dino-5scale_swin-l_8xb2-12e_coco",
    "mask2former_swin_t_ade20k": "mmseg::mask2former/mask2former_swin-t_8xb2-160k_ade20k-512x512",
    "mask2former_swin_l_ade20k": "mmseg::mask2former/"
    "mask2former_swin-l-in22k-384x384-pre_8xb2-160k_ade20k-640x640",
}
DETECTORS = [
    name
    for name in shipped_configs()
    if name.endswith("coco")
    and not name.startswith(("dino", "grounding", "mask2former"))
    and "lite" not in name
]


@pytest.mark.parametrize("name", shipped_configs())
def test_size_weights_and_drop_path_follow_the_name(name):
    backbone = config(name).model.backbone
    family = dict(v1="swin", v2="swinv2", mixer="swin_mixer")[backbone.get("variant", "v1")]
    assert f"{family}_{backbone.arch[0]}_" in name
    usual = 0.3 if name.startswith(("upernet", "mask2former")) else 0.2
    assert backbone.drop_path_rate == DROP_PATH.get(name, usual)
    if name.endswith("imagenet") and "22k" not in name:
        assert "init_cfg" not in backbone
    else:
        source = backbone.init_cfg.checkpoint
        window = 8 if family == "swinv2" else backbone.get("window_size", 7)  # V2's transfers
        assert backbone.arch in source and f"window{window}" in source
        assert ("swinv2" in source, "mlp" in source) == ("swinv2" in name, "mixer" in name)
        assert ("22k" in source) == (
            "22k" in name or "htcpp" in name or window == 12 or backbone.arch == "large"
        )


def plain(settings):
    """Without what differs in spelling alone."""
    if isinstance(settings, dict):
        ignored = ("_scope_", "init_cfg", "backend_args")
        return {k: plain(v) for k, v in settings.items() if k not in ignored and v is not None}
    return list(map(plain, settings)) if isinstance(settings, list | tuple) else settings


def rate_and_decay(cfg, model):
    with scope_of(cfg):
        groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    return [(group["lr"], group["weight_decay"], group["betas"]) for group in groups]


@pytest.mark.parametrize("name", UPSTREAM)
def test_query_models_have_upstreams_model_and_recipe(name):
    ours, theirs = config(name), get_config(f"{UPSTREAM[name]}.py")
    backbone = plain(upstream_backbone(ours.model.backbone, ours.default_scope))
    assert backbone.pop("type").endswith(theirs.model.backbone.type)
    assert backbone.items() <= plain(theirs.model.backbone).items()
    assert plain({**upstream_heads(ours.model), "backbone": None}) == plain(
        {**theirs.model, "backbone": None}
    )
    assert plain(ours.param_scheduler) == plain(as_list(theirs.param_scheduler))
    for key in ("type", "max_iters", "max_epochs"):
        assert ours.train_cfg.get(key) == theirs.train_cfg.get(key)
    assert ours.optim_wrapper.clip_grad.max_norm == theirs.optim_wrapper.clip_grad.max_norm
    model = build(slimmed(name))
    assert rate_and_decay(ours, model) == rate_and_decay(theirs, model)


def test_query_models_have_upstreams_augmentation():
    ours, theirs = (
        [sorted_sides(step) for step in cfg.train_dataloader.dataset.pipeline[1:]]
        for cfg in (config("dino_swin_l_coco"), get_config(f"{UPSTREAM['dino_swin_l_coco']}.py"))
    )
    assert ours[1:] == theirs[1:]
    ours = config("mask2former_swin_t_coco").train_dataloader.dataset.pipeline
    theirs = get_config(f"{UPSTREAM['mask2former_swin_t_coco']}.py").train_pipeline
    for step, upstream in zip(ours[1:], theirs[1:], strict=True):
        assert dict(step).items() <= dict(upstream).items()
    ours = config("mask2former_swin_t_coco_panoptic").train_dataloader.dataset.pipeline
    theirs = get_config(f"{UPSTREAM['mask2former_swin_t_coco_panoptic']}.py").train_pipeline
    for step, upstream in zip(ours[2:], theirs[2:], strict=True):
        assert dict(step).items() <= dict(upstream).items()


def sorted_sides(step):
    """With keep_ratio, the order of a scale's sides does not matter."""
    for node in nodes(step):
        if "scales" in node:
            node["scales"] = [sorted(scale) for scale in node["scales"]]
    return step


@pytest.mark.parametrize("name", DETECTORS)
def test_coco_schedule(name):
    cfg = config(name)
    *milestones, epochs = EPOCHS.get(name) or EPOCHS.get(name[:5], (27, 33, 36))
    warm_up, decay = cfg.param_scheduler
    assert (warm_up.end, warm_up.start_factor, warm_up.by_epoch) == (500, 0.001, False)
    assert (decay.milestones, decay.end, cfg.train_cfg.max_epochs) == (milestones, epochs, epochs)
    optimizer = dict(type="AdamW", lr=1e-4, betas=(0.9, 0.999), weight_decay=0.05)
    assert cfg.optim_wrapper.optimizer == optimizer
    assert cfg.train_dataloader.batch_size == 2


def test_coco_augmentation_equals_mmdets_port_of_it():
    theirs = get_config("mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_ms-crop-3x_coco.py").train_pipeline
    ours = config("mask_rcnn_swin_t_coco").train_dataloader.dataset.pipeline
    assert sorted_sides(ours[1:]) == sorted_sides(theirs[1:])


@pytest.mark.parametrize(
    ("name", "biases_decay"),
    [
        ("htcpp_swin_b_coco", True),
        ("upernet_swin_t_ade20k", True),
        ("swin_t_imagenet", False),
        ("mask_rcnn_swinv2_t_coco", True),
        ("swinv2_t_imagenet", False),
    ],
)
def test_decay_spares_layer_norms_and_bias_tables(name, biases_decay):
    cfg = slimmed(name)
    model = build(cfg)
    with scope_of(cfg):
        groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    spared = {id(p) for group in groups if group["weight_decay"] == 0 for p in group["params"]}
    for path, module in model.named_modules():
        for key, parameter in module.named_parameters(recurse=False):
            exempt = isinstance(module, torch.nn.LayerNorm) or key.endswith("bias_table")
            exempt |= "cpb_mlp" in path or key in ("logit_scale", "q_bias", "v_bias")
            assert (id(parameter) in spared) == (exempt or (key == "bias" and not biases_decay))


def rates(cfg, steps, epoch_length=None):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=cfg.optim_wrapper.optimizer.lr)
    defaults = dict(optimizer=optimizer, epoch_length=epoch_length)
    schedulers = [PARAM_SCHEDULERS.build(s, default_args=defaults) for s in cfg.param_scheduler]
    for _ in range(steps):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()


def test_ade20k_warm_up_multiplies_a_linear_decay():
    for step, rate in enumerate(rates(config("upernet_swin_t_ade20k"), 2000)):
        expected = 6e-5 * (1 - step / 160_000) * min(1, 1e-6 + step / 1500)
        assert rate == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "peak", "warm", "end"),
    [("swin_t_imagenet", 1e-3, 20, 300), ("swin_l_22k_384_imagenet", 4e-5, 5, 30)],
)
def test_imagenet_warms_up_then_follows_a_cosine(name, peak, warm, end):
    curve = list(rates(config(name), end * 10, epoch_length=10))
    assert curve[0] == pytest.approx(peak / 1000)
    for step in range(warm * 10, end * 10):
        cosine = (1 + math.cos(math.pi * (step / 10 - warm) / (end - warm))) / 2
        assert curve[step] == pytest.approx(peak * (0.01 + 0.99 * cosine), abs=peak * 0.01)


@pytest.mark.parametrize(
    ("name", "side"), [("upernet_swin_s_ade20k", 512), ("upernet_swin_l_22k_ade20k", 640)]
)
def test_upernet_scales(name, side):
    cfg = config(name)
    training = cfg.train_dataloader.dataset.pipeline
    assert step_of(training, "RandomCrop").crop_size == cfg.model.data_preprocessor.size
    assert cfg.model.data_preprocessor.size == (side, side)
    assert step_of(cfg.test_dataloader.dataset.pipeline, "Resize").scale == (4 * side, side)
    resizes = step_of(cfg.tta_pipeline, "TestTimeAug").transforms[0]
    assert [step.scale for step in resizes] == [(n * side, n * side // 4) for n in range(2, 8)]


def test_htcpp_has_all_its_parts():
    cfg = config("htcpp_swin_l_coco")
    training = cfg.train_dataloader.dataset.pipeline
    assert [step.type for step in training[1:3]] == ["RleInstaBoost", "LoadAnnotations"]
    assert step_of(training, "RandomResize").scale == [(1600, 400), (1600, 1400)]
    assert cfg.model.neck.type == "GlobalAttentionFPN"
    assert cfg.model.test_cfg.rcnn.nms.type == "soft_nms"
    assert cfg.model.roi_head.semantic_head.num_classes == 183
    assert cfg.train_dataloader.dataset.data_prefix.seg == "stuffthingmaps/train2017/"


@pytest.mark.parametrize("name", shipped_configs())
def test_cudnn_tunes_itself_where_upstream_has_it_on(name):
    assert config(name).env_cfg.cudnn_benchmark == name.endswith(("ade20k", "imagenet"))
