"""What a run says beside its plan: where it will do worse than the user may expect."""

import logging

from mmengine.config import Config

from ..config import model, schedule
from ..config.walk import value_at
from ..data import Prepared
from ..messages import option
from ..tasks import TASKS
from . import rules
from .plan import Plan

_log = logging.getLogger("swin_dense")

_STEPS_TO_LEARN = 100  # the least, with new heads


def advise(plan: Plan, source: Config, final: Config, data: Prepared | None) -> None:
    """`source` is the config as the user gave it, and `final` the one that is run."""
    assert plan.length is not None
    _advise_on_batch(plan, final)
    schedule.warn_if_rate_never_decays(final, plan.length)
    _warn(plan, source, data)


def _advise_on_batch(plan: Plan, cfg: Config) -> None:
    """Say how to match the batch that the config's own learning rate was chosen for."""
    at_once, wanted = (
        plan.processes * plan.batch_size,
        value_at(cfg, "auto_scale_lr.base_batch_size"),
    )
    batch = at_once * plan.accumulate * cfg.optim_wrapper.get("accumulative_counts", 1)
    if not wanted or wanted == batch or (plan.recipe == "finetune" and not plan.auto_scale_lr):
        return
    advice = f"{option('auto_scale_lr', True)} would adapt the learning rate"
    if plan.auto_scale_lr:
        advice = f"the learning rate is scaled by {batch / wanted:g}"
    elif wanted % at_once == 0:
        advice = f"{option('accumulate', wanted // at_once)} would match it, and {advice}"
    elif wanted % plan.processes == 0:
        singly = f"{option('batch_size', 1)} {option('accumulate', wanted // plan.processes)}"
        advice = f"{singly} would match it, and {advice}"
    _log.info(f"The recipe's batch is {wanted}, and this run's {batch}: {advice}.")


def _warn(plan: Plan, cfg: Config, data: Prepared | None) -> None:
    if plan.length and plan.length.steps < _STEPS_TO_LEARN and not plan.load_from:
        _log.warning(
            f"{plan.length.steps} steps are too few for new heads to learn well. Expect low "
            f"scores: give {option('iters', 300)} or more."
        )
    if data is None:
        return
    if plan.masks == "none" and value_at(cfg, "model.roi_head.mask_head"):
        _log.warning(
            "The training labels are boxes without masks: only the box branch is used, and the "
            "mask head's settings have no effect."
        )
    if not plan.stuff_maps and value_at(cfg, "model.roi_head.semantic_head"):
        _log.warning(
            "The training data has no stuff maps: HTC runs without its semantic branch. "
            "For COCO, `swin-dense stuff-maps` makes them."
        )
    if data.is_paper_dataset:
        return
    statistics, queries = data.statistics, model.query_count(cfg.model)
    limit = min(plan.max_dets or 0, queries or plan.max_dets or 0)
    if 0 < limit < statistics.most_objects and not plan.tile:
        remedy = (
            "Use a model without queries, or tiles"
            if limit == queries
            else f"Raise {option('max_dets')}"
        )
        if not TASKS[plan.task].finds_objects:
            limit, remedy = queries or limit, "Raise the model's `num_queries`"
        _log.warning(
            f"An image holds {statistics.most_objects} objects, and the model finds at most "
            f"{limit}. {remedy}."
        )
    if plan.flip and (sided := rules.flip(statistics)):
        _log.warning(
            f"Images are mirrored, though {sided.reason}. {option('no_flip', True)} stops that."
        )
    if (
        plan.image_size
        and not plan.tile
        and TASKS[plan.task].can_tile
        and (tiles := rules.tile(statistics, plan.image_size, finds_objects=bool(limit)))
    ):
        _log.warning(f"Try {option('tile', tiles.value)}: {tiles.reason}.")
