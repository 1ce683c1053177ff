"""`train`, `evaluate` and `serve` as functions. The command line is a thin layer over them."""

import inspect
import os
from collections.abc import Callable
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

from .console import user_facing
from .options import EvaluateOptions, Options, RunOptions, TrainOptions
from .serving import server

if TYPE_CHECKING:
    from .training.runs import Run

Function = TypeVar("Function", bound=Callable[..., Any])


def _takes(options: type[Options]) -> Callable[[Function], Function]:
    """Lists the options' fields as a function's keywords, for `help()` and for editors."""

    def describe(function: Any) -> Any:
        signature = inspect.signature(function)
        first = next(iter(signature.parameters.values()))
        keywords = [
            p for p in inspect.signature(options).parameters.values() if p.name != first.name
        ]
        function.__signature__ = signature.replace(parameters=[first, *keywords])
        lines = (f"        {field.name}: {field.metadata['help']}" for field in fields(options))
        function.__doc__ = f"{function.__doc__}\n    Args:\n" + "\n".join(lines)
        return function

    return describe


@_takes(TrainOptions)
def train(config: str | os.PathLike[str], **keywords: Any) -> "Run | None":
    """Train a model, then evaluate it. The flags of `swin-dense train` are the keywords.

    Under a launcher such as torchrun, ranks other than 0 get None.

    Example:
        >>> run = train("mask_rcnn_lite_swin_t_coco", data="my_dataset", work_dir="run")
        >>> run.scores["coco/bbox_mAP"], run.checkpoint
    """
    return _run("train", TrainOptions.from_keywords(config=config, **keywords))


@_takes(EvaluateOptions)
def evaluate(checkpoint: str | os.PathLike[str], **keywords: Any) -> "Run | None":
    """Score a checkpoint. The flags of `swin-dense test` are the keywords.

    Under a launcher such as torchrun, ranks other than 0 get None.

    Example:
        >>> evaluate("run", split="test").per_class
    """
    return _run("evaluate", EvaluateOptions.from_keywords(checkpoint=checkpoint, **keywords))


@_takes(server.ServeOptions)
def serve(model: str | os.PathLike[str], **keywords: Any) -> None:
    """Answer HTTP requests until SIGTERM or Ctrl-C, as `swin-dense serve` does with these flags.

    Example:
        >>> serve("run", port=8000)
    """
    options = server.ServeOptions.from_keywords(model=model, **keywords)
    with user_facing():
        server.serve(options)


def _run(action: str, options: RunOptions) -> "Run | None":
    if options.launcher == "none" and "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        options = replace(options, launcher="pytorch")  # or each process would train alone
    with user_facing():
        if options.nproc > 1 and options.launcher == "none":
            from .training.launch import call_in_processes

            ranks = replace(options, launcher="pytorch")
            return call_in_processes(options.nproc, _run, action, ranks)
        from .training import runs

        return getattr(runs, action)(options)
