"""Making the plan of a training run from the user's choices, the data and the device."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import get_world_size

from ..checkpoints import (
    PUBLISHED,
    find_checkpoint,
    published_config,
    published_source,
    read_checkpoint,
    to_plain,
)
from ..checkpoints.downloads import is_offline
from ..config import addons, loaders, model, schedule
from ..config.families import family_of
from ..config.model import Pixels
from ..config.source import SourceConfig
from ..config.walk import value_at
from ..data import Prepared, Split, Statistics
from ..errors import CheckpointError, ConfigError
from ..messages import option
from ..ops.devices import (
    choose_device,
    choose_precision,
    cpu_has_bf16,
    describe_device,
    loader_workers,
)
from ..options import RunOptions, TrainOptions
from ..tasks import task_for
from . import rules
from .building import INTERVAL_KEYS, build_inputs
from .choices import SETTINGS, Choices, Ruling, Setting
from .datasets import Once, data_source, prepare_data, takes_images_of
from .opening import plan_in_config, plan_of, try_loading
from .plan import Plan

_log = logging.getLogger("swin_dense")

_LENGTH_KEYS = ("train_cfg.max_iters", "train_cfg.max_epochs")
_BACKBONE_SHAPE = tuple(
    f"model.backbone.{key}" for key in ("arch", "embed_dims", "depths", "variant")
)
_VALIDATIONS_PER_PATIENCE = 4


def plan_training(
    source: SourceConfig,
    options: TrainOptions,
    work_dir: Path,
    resumed: Plan | None = None,
    once: Once = lambda work: work(),
) -> tuple[Plan, Prepared | None]:
    """Return the plan, and the dataset as it was prepared in `work_dir`."""
    require_loader(source, "train")
    task = task_for(source.cfg)
    task.require_applicable(vars(options))
    choices = _start(source, options, resumed, once)
    _require_trainable(choices.cfg, source.name)
    choices.values.update(config=Path(source.name).name, task=task.name, processes=get_world_size())
    choices.values.update(ema=options.ema, patience=options.patience, val_loss=options.val_loss)
    choices.values["log_to"] = tuple(options.log_to or ())
    earlier = choices.earlier

    final = plan_in_config(source) if source.is_final else None
    dataset = data_source(options, (resumed or final or Plan(task="")).data)
    data = None
    if dataset:
        loaders.require_single_dataset(choices.cfg, "train")
        split = None if earlier is None or earlier.split is None else Split.from_dict(earlier.split)
        data = once(partial(prepare_data, choices.cfg, dataset, work_dir, "train", earlier=split))
        dataset = replace(dataset, images=data.images, labels=data.labels)
        masks = "none" if not data.has_masks else "some" if data.partly_outlined else "all"
        choices.values.update(data=dataset, fingerprint=data.fingerprint, masks=masks)
        choices.values.update(classes=tuple(data.classes), stuff_maps=data.has_stuff_maps)
        choices.values.update(split=data.split.to_dict(), stuff_classes=data.stuff_classes)

    default = Ruling("finetune" if data and not data.is_paper_dataset else "paper", origin="recipe")
    recipe = choices.choose("recipe", lambda: default if source.shipped else None)
    choices.follows_rules = recipe == "finetune" and not (final and final.recipe == "finetune")
    _choose_start_weights(choices, options, once)
    device = choose_compute(choices, options, trains=True)
    _choose_inputs(choices, data, on_cpu=device.type == "cpu")

    cfg = build_inputs(source, choices.plan(), data, work_dir)
    loaders.require_own_files(cfg, ("train", "val"))
    choices.values["classes"] = tuple(loaders.classes_of(cfg, "train"))
    choices.values["layers"] = to_plain(model.layers_of(cfg.model))
    _choose_length_and_rates(choices, cfg, data, device)
    for name in ("freeze", "auto_scale_lr", "layer_decay", "seed"):
        choices.choose(name)
    if options.class_weights and data is None:
        raise ConfigError(f"{option('class_weights')} counts classes in {option('data')}.")
    if options.class_weights and data:
        choices.flags["class_weights"] = rules.class_weights(data.statistics.class_counts)
    choices.choose("class_weights")

    return choices.plan(), data


def require_loader(source: SourceConfig, phase: str) -> None:
    if not source.cfg.get(f"{phase}_dataloader"):
        raise ConfigError(f"{source.name} has no `{phase}_dataloader`: it is not a whole config.")


def _require_trainable(cfg: Config, name: str) -> None:
    family = family_of(cfg.model)
    if family.needed_to_train and not value_at(cfg.model, family.needed_to_train):
        raise ConfigError(
            f"{name} is for prediction alone: it has no model.{family.needed_to_train}. Train "
            f"grounding_dino_swin_t_coco, or one of mmdet's fine-tuning configs for {family.name}."
        )


def input_flags(options: RunOptions) -> dict[str, Any]:
    """The flags that training and testing share, under the plan's names."""
    return dict(
        image_size=options.image_size,
        tile=0 if options.image_size else options.tile,
        max_dets=options.max_dets,
        flip=False if options.no_flip else None,
        batch_size=options.batch_size,
        seed=options.seed,
        precision=options.amp,
    )


def _start(
    source: SourceConfig, options: TrainOptions, resumed: Plan | None, once: Once
) -> Choices:
    """Gather the flags, and find the earlier run that this one resumes or starts from."""
    flags = input_flags(options)
    flags |= {
        name: getattr(options, name)
        for name in ("recipe", "lr", "accumulate", "freeze", "layer_decay", "pretrained")
    }
    flags |= dict(
        augment=options.augment and tuple(options.augment),
        auto_scale_lr=options.auto_scale_lr or None,
    )
    flags["length"] = (options.iters, options.epochs) if options.iters or options.epochs else None
    start = options.cfg_options.get("load_from", options.load_from or source.cfg.get("load_from"))
    if options.load_from == "published":
        flags["load_from"] = start = published_source(source.shipped or source.name)
    elif options.load_from and not resumed:
        remote = "://" in options.load_from or published_config(options.load_from)
        flags["load_from"] = (
            options.load_from if remote else str(find_checkpoint(options.load_from))
        )

    if resumed or (source.is_final and not options.load_from):
        own = resumed or plan_in_config(source)
        choices = Choices(source, flags, options.cfg_options, own, same_run=True)
        choices.carry_overrides(("",))
        return choices
    earlier = once(lambda: plan_of(read_checkpoint(start))) if start else None
    if earlier and earlier.task != task_for(source.cfg).name:  # only its backbone is of use
        earlier = Plan(task=earlier.task, split=earlier.split)
    choices = Choices(source, flags, options.cfg_options, earlier)
    choices.carry_overrides(("model.",))
    return choices


def choose_compute(choices: Choices, options: RunOptions, *, trains: bool) -> torch.device:
    """Choose the device, the precision and the loader's workers. A test is in fp32 unless asked."""
    device = choose_device(options.cfg_options.get("device", options.device))
    own = device.type if get_world_size() > 1 else str(device)  # each rank takes its own GPU
    choices.record("device", own, "flag" if options.device else "device")
    choices.values["device_name"] = describe_device(device)
    amp = choices.choose("precision")
    if not trains:
        amp = options.cfg_options.get("amp", options.amp) or "off"
    elif choices.is_left_to_device("precision"):
        fast = device.type == "cpu" and choices.cfg.get("bf16_on_cpu") and cpu_has_bf16()
        reason = "this CPU has instructions for it" if fast else ""
        amp = choices.record("precision", "bf16" if fast else None, "device", reason)
    choices.values["precision"] = choose_precision(amp, device)
    choices.choose("workers")
    if choices.is_left_to_device("workers") and not choices.user_sets(*SETTINGS["workers"].keys):
        choices.record("workers", loader_workers(device), "device")
    return device


def _choose_start_weights(choices: Choices, options: TrainOptions, once: Once) -> None:
    cfg, shipped = choices.cfg, choices.source.shipped
    prompted = family_of(cfg.model).prompted
    asked = choices.flags.get("pretrained", "").lower()
    if asked == "imagenet":
        choices.flags["pretrained"] = choices.stated("pretrained") or "imagenet"
    # The paper's classifier starts from nothing.
    from_nothing = shipped and not choices.stated("pretrained")
    choices.choose(
        "pretrained", lambda: Ruling("imagenet", origin="recipe") if from_nothing else None
    )
    if asked == "none":
        choices.record("pretrained", None, "flag")

    def published() -> Ruling | None:
        reshaped = choices.user_sets(*model.layers_of(cfg.model), *_BACKBONE_SHAPE)
        if shipped not in PUBLISHED or reshaped or choices.origins["pretrained"] != "recipe":
            return None
        source = published_source(str(shipped))
        if options.dry_run and not is_offline():
            return Ruling(source, "if it can be fetched", "recipe")
        if cause := once(partial(_cannot_load, cfg, source)):
            _log.warning(
                f"Starting from ImageNet's weights, since the published model cannot be used: "
                f"{cause} {option('pretrained', 'imagenet')} does so without trying."
            )
            return None
        dataset = "images with text" if prompted else PUBLISHED[str(shipped)].dataset
        return Ruling(source, f"trained on {dataset}", "recipe")

    start = choices.choose("load_from", None if choices.same_run else published)
    # Even the paper's recipe for COCO starts from the published model, which knows the words.
    needs_words = prompted and not (choices.follows_rules or choices.same_run)
    if needs_words and not start and not choices.user_sets("load_from") and (ruling := published()):
        choices.record("load_from", ruling.value, ruling.origin, ruling.reason)


def _cannot_load(cfg: Config, source: str) -> str | None:
    try:
        try_loading(cfg, read_checkpoint(source))
    except CheckpointError as error:
        first = error.__cause__ if isinstance(error.__cause__, CheckpointError) else error
        return str(first).partition("\n")[0]
    return None


def _choose_inputs(choices: Choices, data: Prepared | None, *, on_cpu: bool) -> None:
    """Choose the pixels, the size or the tiles, the anchors, the limits and the mirroring."""
    _choose_pixels(choices, data)
    size, anchors, limit = map(choices.stated, ("image_size", "anchors", "max_dets"))

    def choose(name: str, rule: Callable[[Statistics], Ruling | None], applies: Any = True) -> Any:
        by_data = partial(rule, data.statistics) if data and applies else None
        return choices.choose(name, by_data, with_weights=True)

    task = task_for(choices.cfg)
    resizes = size and not task.keeps_image_size
    may_tile = resizes and task.can_tile and not choices.user_sets(*SETTINGS["image_size"].keys)
    sized = dict(stated=size, finds_objects=limit is not None)
    tile = choices.values["tile"] = choose("tile", partial(rules.tile, **sized), may_tile) or None
    resize = partial(rules.image_size, **sized, on_cpu=on_cpu)
    size = choose("image_size", resize, resizes and not tile)
    turned = "rot90" in (choices.choose("augment") or ())
    seen = dict(cfg=choices.cfg, size=None if tile else size, turned=turned)
    choose("anchors", partial(rules.anchors, **seen, stated=anchors), anchors)
    proposals = choices.stated("proposals")
    fit = partial(rules.proposals, data.statistics, proposals, tile) if data and proposals else None
    choices.choose("proposals", fit)
    has_limit = limit and task.finds_objects
    limit = choose("max_dets", partial(rules.max_dets, stated=limit, tile=tile), has_limit)
    choose("flip", rules.flip)
    if data and choices.follows_rules and not choices.same_run:
        # A further round of labels may be more crowded than the first, or bring a sided class.
        crowded = rules.max_dets(data.statistics, limit, tile) if has_limit else None
        for name, ruling in dict(max_dets=crowded, flip=rules.flip(data.statistics)).items():
            if ruling and choices.origins[name] == "earlier run":
                choices.record(name, ruling.value, ruling.origin, ruling.reason)


def _choose_pixels(choices: Choices, data: Prepared | None) -> None:
    """Trained weights keep their own normalisation, for as long as the images are of their kind."""
    earlier, keys = choices.earlier, SETTINGS["pixels"].keys
    takes_photos = data and choices.values["load_from"] and takes_images_of(Pixels(), data)
    if data is None:
        choices.record("pixels", choices.stated("pixels"), "config")
    elif earlier and "pixels" in earlier.origins and takes_images_of(earlier.pixels, data):
        choices.record("pixels", earlier.pixels, "earlier run")
    elif data.statistics.mean is None or takes_photos:
        choices.record("pixels", Pixels(), "recipe")
    else:
        measured = data.statistics.mean, data.statistics.std
        mean, std = (
            tuple(value_at(choices.cfg, key) if choices.user_sets(key) else values or ())
            for key, values in zip(keys, measured, strict=True)
        )
        reason = "the stem and the normalisation follow them"
        choices.record("pixels", Pixels(data.pixel_type, data.channels, mean, std), "data", reason)  # type: ignore[arg-type]


def _choose_length_and_rates(
    choices: Choices, cfg: Config, data: Prepared | None, device: torch.device
) -> None:
    recipe, values = task_for(cfg).recipe, choices.values
    images = loaders.training_images(cfg)
    size = values["tile"] or values["image_size"] or 800
    per_process = math.ceil(images / get_world_size())
    fitting = partial(rules.batch_size, cfg, recipe, per_process, size, device, values["precision"])
    batch, accumulate = choices.choose("batch_size", fitting), choices.choose("accumulate")
    per_epoch = schedule.steps_per_epoch(cfg, images, batch, accumulate)
    steps = _choose_length(choices, images, per_epoch).steps

    batch_factor = 1.0
    scales_itself = choices.flags.get("auto_scale_lr") or choices.stated("auto_scale_lr")
    if choices.origins["batch_size"] == "device" and not scales_itself:
        batch_factor = batch / min(choices.stated("batch_size"), recipe.batch_size)
    trained = bool(values["load_from"])
    choices.choose("lr", partial(rules.rate, cfg, recipe, steps, batch_factor, trained=trained))
    share = partial(rules.backbone_share, cfg, recipe)
    choices.choose("backbone_share", share if trained or values["pretrained"] else None)
    # Trained heads stay with the optimizer that trained them.
    suits_muon = choices.earlier.muon if choices.earlier else not trained
    choices.choose("muon", partial(rules.muon, cfg) if suits_muon else None)

    val_images = data.splits["val"].images if data and "val" in data.splits else images
    seen = steps * batch * accumulate
    least = choices.choose("validations", partial(rules.validations, seen, val_images)) or 0
    patience = values["patience"] or addons.patience_of(cfg) or 0
    values["validations"] = max(least, _VALIDATIONS_PER_PATIENCE * patience)


def _choose_length(choices: Choices, images: int, per_epoch: int) -> schedule.Length:
    overridden = [choices.overrides.get(key) for key in _LENGTH_KEYS]
    if "length" in choices.flags:
        iters, epochs = overridden if any(overridden) else choices.flags["length"]
        return choices.record(
            "length", schedule.length_of(choices.cfg, per_epoch, iters, epochs), "flag"
        )
    stated = schedule.length_of(choices.cfg, per_epoch, *overridden)

    def rule() -> Ruling | None:
        if choices.user_sets("param_scheduler"):  # its positions belong to the config's length
            return None
        by_epoch = stated.by_epoch and choices.user_sets(*INTERVAL_KEYS)
        return rules.length(images, per_epoch, by_epoch=by_epoch)

    length = (
        choices.choose("length", rule, setting=Setting(_LENGTH_KEYS, lambda _: stated)) or stated
    )
    # With another batch or more images, a run of so many epochs takes another number of steps.
    steps = round(length.epochs) * per_epoch if length.by_epoch else length.steps
    choices.values["length"] = schedule.Length(steps, per_epoch, length.by_epoch)
    return choices.values["length"]
