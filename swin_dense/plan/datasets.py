"""Which dataset a command reads, and preparing it in the work folder."""

import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..config.model import Pixels
from ..config.walk import value_at
from ..data import Prepared, Split, prepare
from ..data.problems import WARNING
from ..errors import DataError
from ..messages import option
from ..options import RunOptions
from ..tasks import task_for
from .plan import DataSource

_log = logging.getLogger("swin_dense")

# Runs a function in one process of a job, and gives every process the result.
Once = Callable[[Callable[[], Any]], Any]


def data_source(options: RunOptions, earlier: DataSource | None) -> DataSource | None:
    """The dataset that the options name, or else the one that the run was trained on."""
    if options.names_data:
        roots = tuple(str(root.absolute()) for root in options.data or ())
        same = earlier is not None and roots == earlier.roots
        unlabelled = options.unlabelled or (earlier.unlabelled if earlier and same else None)
        return DataSource(roots, options.images, options.labels, unlabelled)
    for root in earlier.roots if earlier else ():
        if not Path(root).exists():
            raise DataError(
                f"The run was trained on {root}, which is no longer there. "
                f"Say where it is now with {option('data')}."
            )
    return earlier and replace(earlier, unlabelled=options.unlabelled or earlier.unlabelled)


def prepare_data(
    cfg: Config,
    source: DataSource,
    work_dir: Path,
    purpose: str,
    *,
    earlier: Split | None,
    classes: Sequence[str] | None = None,
    splits: Sequence[str] | None = None,
) -> Prepared:
    name = f"{purpose}-{zlib.crc32(repr((source, splits)).encode(errors='replace')):08x}"
    data = prepare(
        source.roots,
        task_for(cfg).name,
        work_dir / "prepared" / name,
        images=source.images,
        labels=source.labels,
        unlabelled=source.unlabelled,
        classes=classes,
        splits=splits,
        earlier=earlier,
        stuff_classes=value_at(cfg, "model.roi_head.semantic_head.num_classes"),
    )
    sizes = ", ".join(f"{split.images} {name}" for name, split in data.splits.items())
    _log.info(f"Data: {source} ({data.format}): {len(data.classes)} classes; {sizes} images")
    for problem in data.problems:
        _log.log(logging.WARNING if problem.severity == WARNING else logging.INFO, problem.message)
    return data


def takes_images_of(pixels: Pixels, data: Prepared) -> bool:
    return data.pixel_type == pixels.type and data.channels in (1, pixels.channels)
