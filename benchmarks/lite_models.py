"""Each lite model's time beside its backbone's, on one image of 640x384, with random weights.

python -m benchmarks.lite_models [CONFIG ...]

The whole model runs as in `predict`, from pixels to boxes, masks or a label map. A detector's
threshold is lowered until it finds 20 objects, and then as many as it may.
"""

from functools import partial
from typing import Any

import torch

from benchmarks import measure
from swin_dense.config.files import load_config
from swin_dense.diagnostics.costs import UntrainedModel
from swin_dense.ops.devices import autocast
from swin_dense.shipped import shipped_configs

WIDTH, HEIGHT = 640, 384


def rows_of(name: str, device: torch.device, rounds: int) -> list[tuple]:
    model = UntrainedModel(load_config(name), (WIDTH, HEIGHT), device)
    pixels = torch.randn(1, 3, HEIGHT, WIDTH, device=device)

    @torch.no_grad()
    def backbone() -> None:
        with autocast(device, model.model.precision):
            model.network.backbone(pixels)

    work: dict[str, Any] = {"backbone": backbone}
    if model.scores is None:
        work[""] = model.predict
    for objects in () if model.scores is None else (20, None):
        work[str(len(model.predict(objects)))] = partial(model.predict, objects)
    timings = measure.time_in_turn(work, device, rounds)
    alone = timings.pop("backbone")
    return [
        (name, found, alone, whole, f"{whole.median / alone.median:.2f}")
        for found, whole in timings.items()
    ]


def main() -> None:
    parser = measure.argument_parser(__doc__, rounds=9)
    parser.add_argument("configs", nargs="*", default=[n for n in shipped_configs() if "lite" in n])
    args = parser.parse_args()
    measure.print_header(args.device)
    rows = [row for name in args.configs for row in rows_of(name, args.device, args.rounds)]
    measure.print_table(["config", "detections", "backbone", "whole model", "ratio"], rows)


if __name__ == "__main__":
    main()
