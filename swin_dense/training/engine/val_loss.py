"""The training loss on the validation images, logged beside the metrics as `val_loss`."""

import copy
from statistics import fmean
from typing import Any

import torch
from mmengine.dist import broadcast_object_list, collect_results
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from ...config.tiling import load_tiles
from ...config.walk import innermost_dataset, type_name
from .seeding import VALIDATION, reseed


@HOOKS.register_module()
class ValLossHook(Hook):
    """A pass of its own, in evaluation mode: it changes neither the metrics nor the training."""

    priority = "HIGHEST"  # ahead of the hooks that log the metrics
    _loader: Any = None

    @torch.no_grad()
    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        if self._loader is None:
            self._loader = runner.build_dataloader(_loader_settings(runner.cfg), seed=runner.seed)
        model = runner.bare_model
        losses = []
        for index, batch in zip(self._loader.sampler, self._loader, strict=True):
            reseed(0, VALIDATION, index)  # the same anchors and RoIs are sampled every time
            terms = model._run_forward(model.data_preprocessor(batch, True), mode="loss")
            losses.append(float(model.parse_losses(terms)[0]))
        gathered = [collect_results(losses, len(self._loader.dataset), "gpu")]
        broadcast_object_list(gathered)
        if metrics is not None:
            metrics["val_loss"] = fmean(gathered[0])


def _loader_settings(cfg: Any) -> dict:
    """Validation's images and size, with the labels loaded first, as training loads them."""
    loader = copy.deepcopy(cfg.val_dataloader)
    dataset = innermost_dataset(loader)
    training = innermost_dataset(cfg.train_dataloader)["pipeline"]
    dataset["pipeline"] = [
        *(step for step in training if type_name(step).startswith("Load")),
        *(step for step in dataset["pipeline"] if not type_name(step).startswith("Load")),
    ]
    loader.update(batch_size=1, persistent_workers=False)
    if cfg.get("tile"):
        load_tiles(loader, cfg)
    return loader
