"""`swin-dense export CHECKPOINT --out M.onnx`."""

import argparse

from ..exporting.export import Export, ExportOptions, export
from .flags import add_flags, keywords_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ExportOptions)


def run(args: argparse.Namespace) -> None:
    done = export(**keywords_of(args, ExportOptions))
    print("ONNX Runtime against PyTorch:", *done.checks, sep="\n  ")
    if done.trials:
        _print_trials(done)
    print(f"Wrote {done.path} ({done.path.stat().st_size / 1e6:.1f} MB)")
    for name, shape in done.shapes.items():
        role = "input" if name == "images" else "output"
        print(f"  {role:7}{name:12}{' x '.join(map(str, shape))}")
    if not done.trials:
        print('For OpenVINO, set INFERENCE_PRECISION_HINT to "f32": its bf16 changes results.')


def _print_trials(done: Export) -> None:
    from ..evaluation.scores import score_line

    print(f"Sensitive layers kept in fp32: {', '.join(done.sensitive) or 'none'}")
    print("On val, in ONNX Runtime on the CPU:")
    for name, trial in done.trials.items():
        costs = f"{trial.size / 1e6:6.1f} MB {trial.seconds * 1000:6.0f} ms an image"
        print(f"  {name} {costs}  {score_line(trial.scores)}")
