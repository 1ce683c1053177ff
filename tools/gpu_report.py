"""All that needs a GPU, in under ten minutes and offline: python tools/gpu_report.py

Runs `swin-dense benchmark`, trains Mask R-CNN and UPerNet with the default device, precision and
loader beside upstream's own, and runs `pytest -m gpu`. The report is rewritten after each part, so
a part that fails loses nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
MODELS = {"Mask R-CNN": "mask_rcnn_swin_t_coco", "UPerNet": "upernet_swin_t_ade20k"}
_LOG_LINES = 10  # in a training run
_UPSTREAM_WORKERS = dict(mmdet=2, mmseg=4)  # in their own configs for COCO and ADE20K


@dataclass(frozen=True)
class Finished:
    output: str
    failure: str  # empty if it succeeded

    def quoted(self, lines: int) -> str:
        tail = "\n".join(self.output.strip().splitlines()[-lines:])
        return f"{f'**It {self.failure}.**' if self.failure else ''}\n\n```\n{tail}\n```".strip()


class Session:
    """Runs Python commands, each within its share of the time that is left."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self.failed = False

    def run(self, share: float, *arguments: object) -> Finished:
        seconds = max(0.0, share * (self._deadline - time.monotonic()))
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", *map(str, arguments)],
                cwd=ROOT,
                env=dict(os.environ, PYTHONPATH=path),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                status = process.wait(seconds)
                failure = f"failed with exit status {status}" if status else ""
            except subprocess.TimeoutExpired:
                failure = f"was cut off after {seconds:.0f} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            self.failed |= bool(failure)
            return Finished(log.read(), failure)


def sections(session: Session, args: argparse.Namespace, scratch: Path) -> Iterator[str]:
    """The timings run alone. The tests come last, and get the rest of the time."""
    size = ["--image-size", args.image_size] if args.image_size else []
    yield "## Backbone\n\n" + session.run(0.35, "-m", "swin_dense", "benchmark", *size).quoted(60)

    shapes = scratch / "shapes"
    if not (args.detection_data and args.segmentation_data):
        from swin_dense.demo.shapes import write_shapes

        write_shapes(shapes, train=16, val=4, side=args.image_size or 640)
    interval = max(1, args.steps // _LOG_LINES)
    settings = [
        f"default_hooks.logger.interval={interval}",
        f"log_processor.window_size={interval}",
        "default_hooks.checkpoint.interval=-1",
        "default_hooks.checkpoint.save_last=False",
        "default_hooks.checkpoint.save_best=None",
    ]
    datasets = args.detection_data, args.segmentation_data
    for (name, config), data in zip(MODELS.items(), datasets, strict=True):
        ours, theirs = scratch / config, scratch / f"{config}_upstream"
        flags = ["--data", data or shapes, "--iters", args.steps, "--batch-size", 2, "--seed", 0]
        flags += [*size, "--pretrained", "none", "--work-dir", ours]
        command = ["-m", "swin_dense", "train", config, *flags, "--cfg-options", *settings]
        done = session.run(0.25, *command)
        final = ours / f"{config}.py"
        upstream = session.run(0.25, __file__, "--upstream", final, theirs)
        yield f"## {name}\n\n{compare(ours, theirs)}\n\n{done.quoted(40)}"
        if upstream.failure:
            yield f"Upstream's run:\n\n{upstream.quoted(20)}"

    parallel = ["-n", min(8, os.cpu_count() or 1)] if find_spec("xdist") and not args.no_gpu else []
    tests = session.run(1, "-m", "pytest", "tests/gpu", "-m", "gpu", "-q", "--tb=short", *parallel)
    yield "## Tests\n\n" + tests.quoted(150)


def compare(ours: Path, theirs: Path) -> str:
    """From what mmengine logged. The first half of each run warms it up, and is not timed."""
    rows = [
        "| | seconds a step | of which for data | peak memory, MB | first loss | last loss |",
        "|---|---|---|---|---|---|",
    ]
    seconds = []
    for name, folder in (("swin-dense", ours), ("upstream", theirs)):
        files = folder.glob("*/vis_data/scalars.json")
        lines = (line for file in files for line in file.read_text().splitlines())
        logs = [log for log in map(json.loads, lines) if "loss" in log]
        if not logs:
            rows.append(f"| {name} | no step was logged | | | | |")
            continue
        late = logs[len(logs) // 2 :]
        step, waiting = (median(log[key] for log in late) for key in ("time", "data_time"))
        memory = max(log.get("memory", 0) for log in late) or ""
        losses = f"{logs[0]['loss']:.3f} | {logs[-1]['loss']:.3f}"
        rows.append(f"| {name} | {step:.4f} | {waiting:.4f} | {memory} | {losses} |")
        seconds.append(step)
    if len(seconds) == 2:
        rows.append(f"\nswin-dense trains at {seconds[1] / seconds[0]:.2f}x upstream's speed.")
    return "\n".join(rows)


def train_upstream(final_config: Path, work_dir: Path) -> None:
    """Our run's data, schedule and precision, with upstream's model, loader settings and Runner."""
    from mmengine.runner import Runner

    from benchmarks.model_pairs import upstream_backbone, upstream_heads
    from swin_dense.config.files import load_config

    cfg = load_config(final_config)
    cfg.model = upstream_heads(cfg.model)
    cfg.model.backbone = upstream_backbone(cfg.model.backbone, cfg.default_scope)
    cfg.update(work_dir=str(work_dir), val_cfg=None, val_dataloader=None, val_evaluator=None)
    workers = _UPSTREAM_WORKERS[cfg.default_scope]
    cfg.train_dataloader.update(num_workers=workers, persistent_workers=True, pin_memory=False)
    if dtype := {"fp16": "float16", "bf16": "bfloat16"}.get(cfg.get("amp")):
        cfg.optim_wrapper.update(type="AmpOptimWrapper", dtype=dtype)
    Runner.from_cfg(cfg).train()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    flag = parser.add_argument
    flag("--out", type=Path, default=Path("gpu_report.md"), help="default: gpu_report.md")
    flag("--seconds", type=float, default=570, help="for everything (default: 570)")
    flag("--steps", type=int, default=100, help="of each training run (default: 100)")
    flag("--image-size", type=int, help="default: each recipe's")
    for task in ("detection", "segmentation"):
        flag(f"--{task}-data", type=os.path.abspath, metavar="DIR", help="default: drawn shapes")
    flag("--upstream", nargs=2, type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.upstream:
        train_upstream(*args.upstream)
        return 0

    sys.path.insert(0, str(ROOT))
    session = Session(args.seconds)
    from swin_dense.ops.devices import choose_device
    from swin_dense.outputs import write_text

    args.no_gpu = choose_device(launch=False).type == "cpu"
    parts = ["# swin-dense on a GPU"]
    if args.no_gpu:
        parts = ["# swin-dense without a GPU", "A rehearsal in fp32. The GPU tests are skipped."]
    if args.out.exists() and not args.out.read_bytes().startswith(b"# swin-dense "):
        parser.error(f"{args.out} is not an earlier report. Choose another --out.")
    with tempfile.TemporaryDirectory(prefix="swin-dense-") as scratch:
        for section in sections(session, args, Path(scratch)):
            print(section, end="\n\n", flush=True)
            parts.append(section)
            write_text(args.out, "\n\n".join(parts) + "\n")
    print(f"Wrote {args.out}.")
    return int(session.failed)


if __name__ == "__main__":
    sys.exit(main())
