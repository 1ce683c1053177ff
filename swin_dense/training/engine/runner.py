"""mmengine's Runner with our checkpoints, exact resume, and DDP and AMP on any device.

Beyond mmengine's keys, it reads `task`, `class_names`, `device`, `amp`, `accumulate`, `tile` and
`log_to`. Without `amp` it runs in fp32.
"""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import barrier, is_distributed, master_only
from mmengine.hooks import EarlyStoppingHook, EMAHook, LoggerHook
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from ...checkpoints import read_checkpoint, write_checkpoint
from ...config.files import config_source, save_config
from ...config.stored import accepted_types
from ...config.walk import type_name
from ...errors import ConfigError, DataError, Stopped
from ...messages import option
from ...openmmlab.prompts import set_prompt
from ...ops.devices import choose_device, choose_precision, without_tf32
from ...outputs import OwnFiles
from ...plan.model_loading import load_model_weights
from ..tiled_evaluation import TiledTestLoop, TiledValLoop
from .backend import agree_on_backend
from .batches import StepBatches, keep_freed_memory, start_worker, with_faster_steps
from .checkpoints import (
    SafeCheckpointHook,
    restore_training_state,
    save_latest,
    training_state,
)
from .hooks import (
    AveragingHook,
    LateLossesInfoHook,
    ResumableEarlyStoppingHook,
    ShareStatisticsHook,
    ValidationHook,
    drop_average,
    mean_loss,
    val_loss_loader,
)
from .loggers import open_loggers, route_messages
from .loops import EpochLoop, StepLoop
from .signals import StopRequest
from .step import Precision

_log = logging.getLogger("swin_dense")

_LOOPS = {"EpochBasedTrainLoop": EpochLoop, "IterBasedTrainLoop": StepLoop}
_HOOKS = {
    "CheckpointHook": SafeCheckpointHook,
    "EarlyStoppingHook": ResumableEarlyStoppingHook,
    "EMAHook": AveragingHook,
    "RuntimeInfoHook": LateLossesInfoHook,
}
# A checkpoint's `state_dict` is the average already, and a test has no training to stop.
_FOR_TRAINING = (EMAHook, EarlyStoppingHook)
_ON_CTRL_C = "Stopping after this step. Ctrl-C again stops at once, without saving."


def _log_with_latest_step(get_log: Callable, runner: Any, batch_idx: int, mode: str) -> Any:
    if mode == "train":
        runner.train_loop.check_last_step()
    return get_log(runner, batch_idx, mode)


class DenseRunner(Runner):
    metrics: dict | None = None  # of the latest validation
    stopped_early: str | None = None  # when and why
    lr_scale = 1.0

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        self.stop_request = StopRequest(_ON_CTRL_C)
        self.trains = kwargs.get("train_cfg") is not None
        self.thresholds: dict[int, dict] = {}  # of the latest validation, under its step
        self._loaders: list[DataLoader] = []
        self._loggers: list[Any] = []
        if kwargs.get("load_from"):  # nothing is downloaded only to be overwritten
            backbone = model.get("module", model)["backbone"]
            backbone.pop("pretrained", None)
            backbone["init_cfg"] = None
        cfg = kwargs.get("cfg") or {}
        # The process group decides, so that no config can make ranks train apart in silence.
        kwargs["launcher"] = "pytorch" if is_distributed() else "none"
        device = cfg.get("device")
        if device and is_distributed():
            device = torch.device(device).type  # the config may name rank 0's GPU
        self.device = choose_device(device)
        precision = choose_precision(cfg.get("amp") or "off", self.device)
        self.precision = Precision(precision, self.device)
        with self._running():
            super().__init__(model, *args, **kwargs)
            agree_on_backend(self.model, self.precision.dtype)
        self.register_custom_hooks([ShareStatisticsHook(), ValidationHook()])
        if not self.trains:
            self.hooks[:] = [hook for hook in self.hooks if not isinstance(hook, _FOR_TRAINING)]
        if sum(isinstance(hook, EMAHook) for hook in self.hooks) > 1:
            raise ConfigError(f"The config has two EMA hooks. Remove one, or {option('ema')}.")
        for hook in self.hooks:
            if self._loggers and isinstance(hook, LoggerHook):
                hook.log_metric_by_epoch = False  # scores and losses share one axis

    @property
    def bare_model(self) -> Any:
        """The model without its DDP or test-time augmentation wrapper."""
        return getattr(self.model, "module", self.model)

    @property
    def counts_epochs(self) -> bool:
        return isinstance(self.train_loop, EpochLoop)

    @property
    def best_checkpoint(self) -> Path | None:
        """On rank 0, after training."""
        return self._checkpoint_hook.best_checkpoint if self._checkpoint_hook else None

    @property
    def _checkpoint_hook(self) -> SafeCheckpointHook | None:
        return next((hook for hook in self.hooks if isinstance(hook, SafeCheckpointHook)), None)

    def build_model(self, model: Any) -> Any:
        source = self.cfg.get("stored_in")
        with accepted_types(Path(source)) if source else contextlib.nullcontext():
            try:
                built = super().build_model(model)
            except TypeError as error:
                if "unexpected keyword argument" not in str(error):
                    raise
                raise ConfigError(
                    f"The config's model has a setting that its part does not take: {error}. "
                    "Check its spelling, or remove it."
                ) from error
        set_prompt(built, self.cfg.get("class_names") or ())
        return built

    def build_logger(self, *args: Any, **kwargs: Any) -> Any:
        logger = super().build_logger(*args, **kwargs)
        route_messages(logger)
        return logger

    @master_only
    def dump_config(self) -> None:
        """Write the final config beside the log and, in training, to the work folder."""
        source, cfg = Path(self.cfg.filename or "config"), copy.deepcopy(self.cfg)
        name = f"{source.stem}.py"
        if cfg.get("resume"):  # or a new run from this file would resume this one
            cfg.update(resume=False, load_from=cfg.pop("started_from", None))
        save_config(cfg, Path(self.log_dir, name))
        own, target = OwnFiles(Path(self.work_dir), "train"), Path(self.work_dir, name)
        if cfg.get("train_cfg") and (not target.exists() or own.owns(name)):
            with own.writing(name) as file:
                file.write_text(config_source(cfg), encoding="utf-8")

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.device.type == "cuda" and self.trains:  # mmengine takes the current GPU
            return super().wrap_model(model_wrapper_cfg, model)
        model = revert_sync_batchnorm(model.to(self.device))  # SyncBN needs GPUs
        if not self.distributed or not self.trains:
            return model
        unused = self.cfg.get("find_unused_parameters", False)
        return MMDistributedDataParallel(
            module=model, broadcast_buffers=False, find_unused_parameters=unused
        )

    def build_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> DataLoader:
        loader = Runner.build_dataloader(dataloader, *args, **kwargs)
        loader.pin_memory &= self.device.type == "cuda"
        loader.worker_init_fn = partial(start_worker, loader.worker_init_fn)
        self._loaders.append(loader)
        return loader

    def build_visualizer(self, visualizer: Any = None) -> Any:
        if self.trains and self.cfg.get("log_to"):
            self._loggers = open_loggers(self.cfg.log_to, self.work_dir)
            visualizer = dict(visualizer or dict(type="Visualizer"))
            backends = visualizer.get("vis_backends") or [dict(type="LocalVisBackend")]
            visualizer["vis_backends"] = [*backends, *self._loggers]
        return super().build_visualizer(visualizer)

    def build_log_processor(self, log_processor: Any) -> Any:
        built = super().build_log_processor(log_processor)
        built.get_log_after_iter = partial(_log_with_latest_step, built.get_log_after_iter)
        return built

    def build_val_loop(self, loop: Any) -> Any:
        tiled = self.cfg.get("tile")
        built = super().build_val_loop({**loop, "type": TiledValLoop} if tiled else loop)
        built.run = self._scoring()(built.run)
        return built

    def build_test_loop(self, loop: Any) -> Any:
        tiled = self.cfg.get("tile")
        return super().build_test_loop({**loop, "type": TiledTestLoop} if tiled else loop)

    def build_evaluator(self, evaluator: Any) -> Any:
        built = super().build_evaluator(evaluator)
        for metric in built.metrics:
            # Through the process group, on any device. "cpu" needs a folder that all nodes share.
            metric.collect_device = "gpu"
        return built

    def build_train_loop(self, loop: Any) -> Any:
        if not isinstance(loop, dict):
            return loop
        settings = {key: value for key, value in loop.items() if key not in ("type", "by_epoch")}
        kind = _LOOPS.get(type_name(loop), None if "type" in loop else StepLoop)
        if kind is None:
            raise ConfigError(f"{type_name(loop)} needs OpenMMLab's own tools/train.py.")
        loader = self.build_dataloader(with_faster_steps(self.cfg.train_dataloader), seed=self.seed)
        if not len(loader):
            raise DataError(f"The training set has no whole batch. Lower {option('batch_size')}.")
        batches = StepBatches(loader, self.seed, self.cfg.get("accumulate") or 1)
        self._loaders.append(batches.loader)
        return (EpochLoop if loop.get("by_epoch") else kind)(self, batches, **settings)

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        if isinstance(hook, dict) and type_name(hook) in _HOOKS:
            hook = {**hook, "type": _HOOKS[type_name(hook)]}
        super().register_hook(hook, priority)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        def is_news(record: logging.LogRecord) -> bool:  # mmengine warns of each frozen tensor
            return "is skipped since its requires_grad" not in record.getMessage()

        self.logger.addFilter(is_news)
        try:
            return super().build_optim_wrapper(optim_wrapper)
        finally:
            self.logger.removeFilter(is_news)

    def scale_lr(self, optim_wrapper: Any, auto_scale_lr: dict | None = None) -> None:
        if auto_scale_lr and auto_scale_lr.get("enable"):
            base = auto_scale_lr["base_batch_size"] / (self.cfg.get("accumulate") or 1)
            self.lr_scale = self.world_size * self.cfg.train_dataloader["batch_size"] / base
            super().scale_lr(optim_wrapper, {**auto_scale_lr, "base_batch_size": base})

    def train(self) -> nn.Module:
        with self._running(), contextlib.ExitStack() as stack:
            if self.device.type == "cpu":
                keep_freed_memory()
                stack.callback(keep_freed_memory, 64)
            return super().train()

    def validation_loss(self) -> float:
        return mean_loss(self.bare_model, self._val_loss_loader)

    @cached_property
    def _val_loss_loader(self) -> DataLoader:
        return self.build_dataloader(val_loss_loader(self.cfg), seed=self.seed)

    def test(self) -> dict:
        test_step = self.model.test_step

        def at_our_precision(batch: Any) -> Any:  # inside mmengine's loop, which turns autocast off
            with self.precision.autocast():
                return test_step(batch)

        self.model.test_step = at_our_precision
        with self._running(), self._scoring():
            return super().test()

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[None]:
        """Scores must not depend on TF32. And cuDNN would tune itself for each image's size."""
        with contextlib.ExitStack() as stack:
            if self.device.type == "cuda":
                cudnn = torch.backends.cudnn
                stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = False
                stack.enter_context(without_tf32())
            yield

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Makes our GPU the current one, and closes what mmengine leaves open afterwards."""
        try:
            with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
                yield
        except BaseException as error:
            interrupted = isinstance(error, Stopped | KeyboardInterrupt)
            for logger in self._loggers:
                logger.status = "KILLED" if interrupted else "FAILED"
            if hasattr(self, "visualizer"):
                self.visualizer.close()
            raise
        finally:
            for loader in self._loaders:
                loader._iterator = None  # which owns the persistent workers

    def load_or_resume(self) -> None:
        if not self.cfg.get("load_from"):
            return
        checkpoint = read_checkpoint(self.cfg.load_from)
        content = dict(checkpoint.extra, state_dict=checkpoint.state_dict, meta=checkpoint.meta)
        self.call_hook("after_load_checkpoint", checkpoint=content)
        if self.cfg.get("resume") and not any(isinstance(hook, EMAHook) for hook in self.hooks):
            drop_average(content)
        checkpoint = replace(checkpoint, state_dict=content["state_dict"])
        if self.cfg.get("resume"):
            self.bare_model.load_state_dict(checkpoint.state_dict)
            restore_training_state(self, checkpoint)
            _log.info(f"Resumed from {checkpoint.path}, after step {self.iter}")
        else:
            load_model_weights(
                self.bare_model, checkpoint, fine_tune=self.trains, classes=self.cfg.class_names
            )

    def save_progress(self, epoch_is_done: bool = False) -> Path:
        """A checkpoint of this very step, on the disk before any rank continues."""
        meta = dict(epoch=self.epoch, iter=self.iter)
        hook, name = self._checkpoint_hook, f"iter_{self.iter}.pth"
        if epoch_is_done and hook and hook.by_epoch:
            name = f"epoch_{self.epoch}.pth"
        path = save_latest(self, name, meta, hook.max_keep_ckpts if hook else -1)
        barrier()
        return path

    @master_only
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        *_: Any,
        save_optimizer: bool = True,
        meta: dict | None = None,
        **__: Any,
    ) -> None:
        dataset_meta = getattr(self.train_dataloader.dataset, "metainfo", {})
        place = dict(epoch=self.epoch, iter=self.iter, seed=self.seed, processes=self.world_size)
        content = dict(
            training_state(self) if save_optimizer else {},
            state_dict=self.bare_model.state_dict(),
            meta={**place, **(meta or {}), "dataset_meta": dataset_meta},
        )
        self.call_hook("before_save_checkpoint", checkpoint=content)
        write_checkpoint(
            Path(out_dir, filename),
            validation=self.thresholds.get(content["meta"]["iter"]),
            state_dict=content.pop("state_dict"),
            meta=content.pop("meta"),
            classes=self.cfg.class_names,
            task=self.cfg.task,
            config=self.cfg.to_dict(),
            extra=content,
        )
