"""`swin-dense info --env`: what is installed, what is in use, and how to fix what is broken."""

import platform
from collections.abc import Iterator
from importlib import import_module, metadata

from .. import __version__

# Each import name, the distributions that can own it, and what to install for it.
_PACKAGES = {
    "torch": (["torch"], "torch"),
    "torchvision": (["torchvision"], "torchvision"),
    "numpy": (["numpy"], "numpy"),
    "cv2": (
        [f"opencv-{kind}python{end}" for kind in ("", "contrib-") for end in ("", "-headless")],
        "opencv-python-headless",
    ),
    "mmengine": (["mmengine", "mmengine-lite", "onedl-mmengine"], "'mmengine>=0.10.7,<0.12'"),
    "mmcv": (["mmcv-lite", "mmcv", "mmcv-full", "onedl-mmcv"], "'mmcv-lite>=2.1,<2.2'"),
    "mmdet": (["mmdet", "onedl-mmdetection"], "mmdet==3.3.0"),
    "mmseg": (["mmsegmentation", "onedl-mmsegmentation"], "mmsegmentation==1.2.2"),
    "pycocotools": (["pycocotools"], "pycocotools"),
    "hotcoco": (["hotcoco"], "hotcoco"),
}
_OPTIONAL = ["triton", "onnx", "onnxruntime", "instaboostfast"]
_NEEDS = {"torchvision": ["torch"], "mmengine": ["cv2"], "mmcv": ["mmengine"]}
_NEEDS |= {"mmdet": ["mmcv"], "mmseg": ["mmcv"]}


def describe() -> int:
    """Print the installation, and return 1 if something in it is broken."""
    _row("swin-dense", __version__)
    _row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    problems = []
    broken: set[str] = set()
    for module, (owners, _) in _PACKAGES.items():
        found = _installed(owners)
        _row(module, ", ".join(found) or "not installed")
        if module == "mmcv" and len(found) > 1:
            problems.append(
                f"{' and '.join(found)} overwrite each other's files.\n"
                f"  pip uninstall -y {' '.join(owners)}\n  then install one of them again."
            )
        if broken.intersection(_NEEDS.get(module, [])):
            broken.add(module)
        elif problem := _import_problem(module):
            broken.add(module)
            problems.append(problem)
    for name in _OPTIONAL:
        _row(name, ", ".join(_installed([name])) or "not installed (optional)")
    problems += [f"{name} is missing.\n  pip install {name}" for name in _missing_requirements()]
    if "torch" not in broken:
        _describe_device()
    if not problems:
        problems += _describe_ops()
    for problem in problems:
        print(f"\nproblem: {problem}")
    if not problems:
        print("\nNo problems found.")
    return 1 if problems else 0


def _row(name: str, value: str) -> None:
    print(f"{name:<16}{value}")


def _installed(distributions: list[str]) -> list[str]:
    found = (next(iter(metadata.distributions(name=name)), None) for name in distributions)
    return [f"{each.version} ({each.metadata['Name']})" for each in found if each]


def _missing_requirements() -> Iterator[str]:
    """Our smaller dependencies, which `pip install --no-deps` leaves to the user."""
    from packaging.requirements import Requirement

    examined = {owner for owners, _ in _PACKAGES.values() for owner in owners}
    for distribution in metadata.distributions(name="swin-dense"):
        for requirement in map(Requirement, distribution.requires or []):
            name = requirement.name
            if not requirement.marker and name not in examined and not _installed([name]):
                yield name
        break


def _import_problem(module: str) -> str | None:
    try:
        import_module(module)
    except Exception as error:  # a broken compiled package can raise anything
        return f"`import {module}` fails: {error}\n  {_remedy(module, error)}"
    return None


def _remedy(module: str, error: Exception) -> str:
    """The command that fixes a failed import of `module`."""
    text = str(error)
    if "libGL" in text or "libglib" in text or "libgthread" in text:
        return "pip uninstall -y opencv-python && pip install --force-reinstall --no-deps " + (
            "opencv-python-headless"
        )
    if "MMCV==" in text or "_ext" in text:
        return "pip uninstall -y mmcv mmcv-full mmcv-lite && pip install 'mmcv-lite>=2.1,<2.2'"
    if module == "torchvision":
        return (
            "pip install --force-reinstall torch torchvision  (they must be built for each other)"
        )
    return f"pip install --upgrade {_PACKAGES[module][1]}"


def _describe_device() -> None:
    import torch

    if torch.cuda.is_available():
        _row("device", f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
    else:
        build = "no GPU found" if torch.version.cuda else "this torch is built without CUDA"
        _row("device", f"CPU, {torch.get_num_threads()} threads ({build})")
    _row("backend", "auto: torch, or triton where `swin-dense benchmark` has found it faster")


def _describe_ops() -> list[str]:
    try:
        from ..openmmlab.compat.ops import ops_in_use
    except Exception as error:
        return [f"OpenMMLab cannot be set up: {error}\n  {_remedy('mmcv', error)}"]
    _row("ops", ops_in_use())
    return []
