"""The config that scores a checkpoint on a dataset."""

from functools import partial
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..checkpoints import published_source
from ..config import loaders, model, pipelines
from ..config.families import family_of
from ..config.files import override
from ..config.walk import as_list, innermost_dataset
from ..data import Split
from ..errors import DataError
from ..options import EvaluateOptions
from ..tasks import task_for
from .building import set_device, use_split
from .datasets import Once, data_source, prepare_data, takes_images_of
from .opening import OpenedModel, open_model
from .plan import DataSource
from .planning import choose_compute, input_flags, require_loader

_TRAINING_ONLY = (
    *("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler"),
    *("val_dataloader", "val_cfg", "val_evaluator"),
)


def open_for_test(options: EvaluateOptions) -> OpenedModel:
    source = options.checkpoint
    if source == "published" and options.config:
        source = published_source(options.config)
    flags, overrides = input_flags(options), options.cfg_options
    return open_model(
        source, options.config, flags=flags, overrides=overrides, tta=options.tta, scoring=True
    )


def config_for_test(
    opened: OpenedModel, options: EvaluateOptions, work_dir: Path, once: Once = lambda work: work()
) -> Config:
    """Return what a runner needs to test the model. A dataset is prepared in `work_dir`."""
    require_loader(opened.source, "test")
    trained, checkpoint, split = opened.trained, opened.checkpoint, options.split or "val"
    cfg = opened.choices.cfg
    dataset = data_source(options, trained.data if trained else None)
    if options.split and not dataset:
        dataset = DataSource((innermost_dataset(cfg.test_dataloader).get("data_root") or "data",))
    data = None
    if dataset:
        earlier = Split.from_dict(trained.split) if trained and trained.split else Split()
        takes_any = family_of(cfg.model).prompted and options.names_data
        classes = None if takes_any else checkpoint.classes
        chosen: dict[str, Any] = dict(earlier=earlier, classes=classes, splits=[split])
        data = once(partial(prepare_data, cfg, dataset, work_dir, "test", **chosen))
        if trained and not takes_images_of(trained.pixels, data):
            raise DataError(
                f"The images in {dataset} have {data.channels} channel(s) of {data.pixel_type}, "
                f"but the model was trained on {trained.pixels.channels} of {trained.pixels.type}."
                " Test it on images of that kind."
            )

    cfg = opened.config()
    cfg.work_dir = str(work_dir)
    if data:
        model.set_num_classes(cfg.model, len(data.classes))
        use_split(cfg, "test", data, next(iter(data.splits)))
    if options.batch_size:
        cfg.test_dataloader.batch_size = options.batch_size
    override(
        cfg,
        {
            k: v
            for k, v in options.cfg_options.items()
            if k.startswith(("test_dataloader", "test_evaluator"))
        },
    )
    choose_compute(opened.choices, options, trains=False)
    opened.choices.choose("seed")
    set_device(cfg, opened.choices.plan())
    if options.out:
        dump = dict(type=task_for(cfg).dump_metric, out_file_path=str(options.out))
        cfg.test_evaluator = [*as_list(cfg.test_evaluator), dump]
    cfg.update(dict.fromkeys(_TRAINING_ONLY), load_from=str(checkpoint.path), resume=False)
    loaders.require_own_files(cfg, ("test",))
    cfg.class_names = loaders.classes_of(cfg, "test")
    cfg.plan = trained and trained.to_dict()
    if options.tta:
        pipelines.use_tta(cfg)
    return cfg
