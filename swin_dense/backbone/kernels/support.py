"""What the kernels can do. Anything else is refused here, by name."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from ...errors import ConfigError, InstallationError

MAX_WINDOW = 16
HEAD_DIMS = (16, 32, 64)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OLDEST_TRITON = (3, 6)
HAS_CUSTOM_OPS = hasattr(torch.library, "custom_op")  # torch 2.4

_REMEDY = 'Use backend="auto".'


def uses_tf32(dtype: torch.dtype) -> bool:
    """Whether torch's own CUDA matmuls in this dtype now round to TF32. The kernels follow them."""
    if dtype != torch.float32:
        return False
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):  # torch 2.9: once this is set, `allow_tf32` raises
        return matmul.fp32_precision == "tf32"
    return matmul.allow_tf32


def check_model(window: int, head_dim: int, attn_drop_rate: float = 0.0) -> None:
    """Refuses a model that the kernels cannot run. Does not import Triton."""
    _check_sizes(window, head_dim)
    if attn_drop_rate:
        raise ConfigError(
            f'backend="triton" has no attention dropout, but attn_drop_rate={attn_drop_rate}. '
            f'Set it to 0, or use backend="auto".'
        )


def check_installed() -> None:
    if not HAS_CUSTOM_OPS or find_spec("triton") is None:
        raise _needs_triton(f"torch {torch.__version__} without it")


def check_call(
    qkv: Tensor,
    qkv_bias: Tensor | None,
    table: Tensor,
    heads: int,
    window: int,
    shift: int,
    scale: float,
    logit_scales: Tensor | None,
) -> None:
    """The kernels trust their arguments: a wrong shape would read other tensors' memory."""
    if qkv.dim() != 4 or heads < 1 or qkv.shape[3] % (3 * heads):
        raise ConfigError(
            f"qkv must be (B, H, W, 3 * heads * head width), not {tuple(qkv.shape)} "
            f"with heads={heads}."
        )
    _check_sizes(window, qkv.shape[3] // (3 * heads))
    if not 0 <= shift < window:
        raise ConfigError(f"shift must be from 0 to {window - 1} at window {window}, not {shift}.")
    check_tensor("qkv", qkv, qkv.shape, qkv.device)
    check_tensor("table", table, ((2 * window - 1) ** 2, heads), qkv.device)
    if qkv_bias is not None:
        check_tensor("qkv_bias", qkv_bias, qkv.shape[3:], qkv.device)
    if logit_scales is not None:
        check_tensor("logit_scales", logit_scales, (heads,), qkv.device)
    check_device(qkv.device)


def check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.dtype not in DTYPES:
        raise ConfigError(
            f'backend="triton" takes float32, float16 and bfloat16, but {name} is {tensor.dtype}. '
            f"{_REMEDY}"
        )
    if tensor.shape != shape or tensor.device != device:
        raise ConfigError(
            f"{name} must be {tuple(shape)} on {device}, "
            f"not {tuple(tensor.shape)} on {tensor.device}."
        )


def _check_sizes(window: int, head_dim: int) -> None:
    if not 1 <= window <= MAX_WINDOW:
        raise ConfigError(
            f'backend="triton" takes windows up to {MAX_WINDOW}, not window_size={window}. '
            f"{_REMEDY}"
        )
    if head_dim not in HEAD_DIMS:
        raise ConfigError(
            f'backend="triton" takes a head width (embed_dims / num_heads) of 16, 32 or 64, '
            f"not {head_dim}. {_REMEDY}"
        )


@cache
def check_device(device: torch.device) -> None:
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        raise _needs_triton(f"Triton {triton.__version__}")
    if device.type == "meta" or (device.type == "cpu" and triton.knobs.runtime.interpret):
        return
    if device.type != "cuda" or torch.version.hip:
        raise ConfigError(
            f'backend="triton" needs an NVIDIA GPU, but the input is on {device}'
            f"{' (ROCm)' if torch.version.hip else ''}. {_REMEDY} To check the kernel on the CPU, "
            f"slowly, start Python with TRITON_INTERPRET=1."
        )
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise ConfigError(
            f'backend="triton" needs compute capability 8.0 (Ampere) or later, which '
            f"{torch.cuda.get_device_name(device)} lacks. {_REMEDY}"
        )


def _needs_triton(found: str) -> InstallationError:
    return InstallationError(
        f'backend="triton" needs Triton 3.6 or later, and found {found}. '
        f'Install a CUDA build of torch 2.10 or later, which brings it, or use backend="auto".'
    )
