"""`swin-dense check DIR`"""

import argparse
import json
from pathlib import Path

from ..errors import DataError
from .flags import positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "data",
        type=Path,
        nargs="*",
        metavar="DIR",
        help="the dataset's folder, or a label file in it; several are merged",
    )
    flag("--images", type=Path, metavar="DIR", help="the images, where the folder leaves it open")
    flag("--labels", type=Path, metavar="PATH", help="the labels: a folder, a file or a 'pattern*'")
    flag(
        "--unlabelled",
        choices=["background", "skip"],
        help="whether images without labels show no object, or are left out",
    )
    flag("--json", action="store_true", help="print the findings as JSON")
    flag("--show-dir", type=Path, metavar="OUT", help="draw the labels as training will see them")
    flag(
        "--show-limit",
        type=positive_int,
        default=200,
        metavar="N",
        help="the most images to draw from each split (default: %(default)s)",
    )
    flag(
        "--task",
        choices=["detection", "segmentation", "panoptic", "classification"],
        help="read the labels as a model for this task would (default: what they were made for)",
    )
    flag("--model", metavar="RUN", help="rank the labels that this model takes to be wrong")
    flag("--out", type=Path, metavar="DIR", help="for that ranking (default: label_review)")
    flag("--device", metavar="D", help="for the model (default: a CUDA GPU, if there is one)")


def run(args: argparse.Namespace) -> int:
    from ..data import CheckResult
    from ..evaluation.review import check

    try:
        result = check(
            args.data,
            task=args.task,
            images=args.images,
            labels=args.labels,
            unlabelled=args.unlabelled,
            show_dir=args.show_dir,
            show_limit=args.show_limit,
            model=args.model,
            out=args.out,
            device=args.device,
        )
    except DataError as error:
        result = CheckResult.of_error(error)
    if result.format is None and not args.json:
        raise DataError(result.problems[0].message)
    print(json.dumps(result.to_dict()) if args.json else result)
    return int(not result.ok)
