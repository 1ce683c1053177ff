"""`swin-dense info --env`: what is installed, what is in use, and how to fix what is broken."""

import platform
import subprocess
from collections.abc import Iterator
from importlib import import_module, metadata

from .. import __version__
from ..errors import UserError
from ..installation import installed_version, require_opencv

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
# A package is not imported if one that it needs is broken, which would repeat that error.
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
        problems += _describe_device(with_nms="torchvision" not in broken)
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
    return [f"{version} ({name})" for name in distributions if (version := installed_version(name))]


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
        if module == "cv2":
            require_opencv()
        import_module(module)
    except UserError as error:
        return str(error)
    except Exception as error:  # a broken compiled package can raise anything
        return f"`import {module}` fails: {error}\n  {_remedy(module, error)}"
    return None


def _remedy(module: str, error: Exception) -> str:
    """The command that fixes a failed import of `module`."""
    text = str(error)
    if "MMCV==" in text or "_ext" in text:
        return "pip uninstall -y mmcv mmcv-full mmcv-lite && pip install 'mmcv-lite>=2.1,<2.2'"
    if module == "torchvision":
        return "pip install --force-reinstall torch torchvision  # they are built for each other"
    return f"pip install --upgrade {_PACKAGES[module][1]}"


def _describe_device(with_nms: bool) -> list[str]:
    """Runs a kernel and an NMS, because torch calls a GPU available even if it cannot use it."""
    import torch

    from ..ops.devices import choose_device, cuda_problem, describe_device

    problem = cuda_problem()
    device = choose_device("cpu" if problem else None)
    others = torch.cuda.device_count() - 1 if device.type == "cuda" else 0
    _row("device", describe_device(device) + (f", and {others} more" if others else ""))
    _row("backend", "auto: torch, or triton where `swin-dense benchmark` has found it faster")
    if problem:
        return [f"The GPU cannot be used, because {problem}\n  {_install_torch_for_gpu()}"]
    if with_nms:
        from torchvision.ops import nms

        try:
            nms(torch.ones(1, 4, device=device), torch.ones(1, device=device), 0.5).tolist()
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0].partition(". ")[0]
            on_gpu = device.type == "cuda"
            remedy = _install_torch_for_gpu() if on_gpu else _remedy("torchvision", error)
            return [f"torchvision's NMS does not run on {device}: {cause}\n  {remedy}"]
    return []


def _install_torch_for_gpu() -> str:
    """The command that installs the build of torch for this GPU and driver, or what is in its way.

    CUDA 13 needs driver 580 and compute capability 7.5. CUDA 12.6 needs driver 525, and has no
    kernels for Blackwell (capability 10 and up).
    """
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        gpus = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
        capability, driver = min(
            (float(capability), int(version.partition(".")[0]))
            for capability, version in (line.split(",") for line in gpus.splitlines())
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return "`nvidia-smi` does not describe the GPU either: install or update NVIDIA's driver."
    if driver < (needed := 580 if capability >= 10 else 525):
        return f"Update NVIDIA's driver from {driver} to {needed} or later."
    cuda = "cu130" if driver >= 580 and capability >= 7.5 else "cu126"
    index = f"https://download.pytorch.org/whl/{cuda}"
    return f"pip install --force-reinstall torch torchvision --index-url {index}"


def _describe_ops() -> list[str]:
    try:
        from ..openmmlab.compat.ops import ops_in_use
    except Exception as error:
        return [f"OpenMMLab cannot be set up: {error}\n  {_remedy('mmcv', error)}"]
    _row("ops", ops_in_use())
    return []
