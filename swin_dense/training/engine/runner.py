"""mmengine's Runner with our checkpoints, exact resume, and DDP and AMP on any device.

Beyond mmengine's keys, it reads `task`, `class_names`, `amp` and `accumulate` from the config.
"""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import all_reduce, barrier, master_only
from mmengine.hooks import Hook
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from ...config.walk import type_name
from ...errors import ConfigError, DataError, Stopped
from ...weights.checkpoint import read_checkpoint, write_checkpoint
from ...weights.model_loading import load_model_weights
from .batches import StepBatches
from .loops import EpochLoop, StepLoop
from .precision import Precision
from .resuming import restore_training_state, training_state
from .saving import SafeCheckpointHook, save_latest
from .signals import StopRequest, start_worker

_log = logging.getLogger("swin_dense")

_LOOPS = {"EpochBasedTrainLoop": EpochLoop, "IterBasedTrainLoop": StepLoop}


class _DuringValidation(Hook):
    def after_val_iter(self, runner: Any, *_: Any, **__: Any) -> None:
        # Processes can only agree if each has the same number of batches.
        if getattr(runner.val_dataloader.sampler, "round_up", not runner.distributed):
            signal = torch.tensor(runner.stop_request.signal, device=get_device())
            all_reduce(signal, "max")
            if signal:
                raise Stopped(int(signal))

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        runner.metrics = dict(metrics or {})


class DenseRunner(Runner):
    metrics: dict | None = None  # of the latest validation
    lr_scale = 1.0
    _load_from: str | None
    _has_loaded: bool

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        self.stop_request = StopRequest()
        if kwargs.get("load_from"):  # nothing is downloaded only to be overwritten
            backbone = model.get("module", model)["backbone"]
            backbone.pop("pretrained", None)
            backbone["init_cfg"] = None
        super().__init__(model, *args, **kwargs)
        self.precision = Precision(self.cfg.get("amp"))
        self.register_hook(_DuringValidation(), "VERY_HIGH")

    @property
    def bare_model(self) -> Any:
        """The model without its DDP or test-time augmentation wrapper."""
        return getattr(self.model, "module", self.model)

    @property
    def counts_epochs(self) -> bool:
        return isinstance(self.train_loop, EpochLoop)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if get_device() != "cpu" and self._train_loop is not None:
            return super().wrap_model(model_wrapper_cfg, model)
        model = revert_sync_batchnorm(model.to(get_device()))  # SyncBN needs GPUs
        if not self.distributed or self._train_loop is None:
            return model
        unused = self.cfg.get("find_unused_parameters", False)
        return MMDistributedDataParallel(
            module=model, broadcast_buffers=False, find_unused_parameters=unused
        )

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> DataLoader:
        loader = Runner.build_dataloader(dataloader, *args, **kwargs)
        loader.worker_init_fn = partial(start_worker, loader.worker_init_fn)
        return loader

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
        loader = self.build_dataloader(self._train_dataloader, seed=self.seed)
        if not len(loader):
            raise DataError("The training set has no whole batch. Lower --batch-size.")
        batches = StepBatches(loader, self.seed, self.cfg.get("accumulate") or 1)
        return (EpochLoop if loop.get("by_epoch") else kind)(self, batches, **settings)

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        if isinstance(hook, dict) and type_name(hook) == "CheckpointHook":
            hook = {**hook, "type": SafeCheckpointHook}
        super().register_hook(hook, priority)

    def scale_lr(self, optim_wrapper: Any, auto_scale_lr: dict | None = None) -> None:
        if auto_scale_lr and auto_scale_lr.get("enable"):
            base = auto_scale_lr["base_batch_size"] / (self.cfg.get("accumulate") or 1)
            self.lr_scale = self.world_size * self._train_dataloader["batch_size"] / base
            super().scale_lr(optim_wrapper, {**auto_scale_lr, "base_batch_size": base})

    def test(self) -> dict:
        self.model.test_step = self.precision.autocast()(self.model.test_step)
        return super().test()

    def load_or_resume(self) -> None:
        if self._has_loaded or not self._load_from:
            return
        checkpoint = read_checkpoint(self._load_from)
        if self._resume:
            content = dict(checkpoint.extra, state_dict=checkpoint.state_dict, meta=checkpoint.meta)
            self.call_hook("after_load_checkpoint", checkpoint=content)
            self.bare_model.load_state_dict(content["state_dict"])
            restore_training_state(self, checkpoint)
            _log.info(f"Resumed from {checkpoint.path}, after step {self.iter}")
        else:
            trains = self._train_loop is not None
            load_model_weights(
                self.bare_model, checkpoint, fine_tune=trains, classes=self.cfg.class_names
            )
        self._has_loaded = True

    def save_progress(self) -> Path:
        """A checkpoint of this very step, on the disk before any process goes on."""
        meta = dict(epoch=self.epoch, iter=self.iter)
        hooks = [hook for hook in self.hooks if isinstance(hook, SafeCheckpointHook)]
        keep = hooks[0].max_keep_ckpts if hooks else -1
        path = save_latest(self, f"iter_{self.iter}.pth", meta, keep)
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
            state_dict=content.pop("state_dict"),
            meta=content.pop("meta"),
            classes=self.cfg.class_names,
            task=self.cfg.task,
            config=self.cfg.to_dict(),
            extra=content,
        )
