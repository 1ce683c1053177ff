"""Mixed precision on any device. mmengine's `AmpOptimWrapper` insists on a GPU."""

from typing import Any

import torch
from mmengine.device import get_device

from ...errors import ConfigError
from ...messages import option

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Precision:
    """`amp` is None, "fp16", "bf16", or "auto": fp16 on a GPU, as in OpenMMLab, and else bf16."""

    def __init__(self, amp: str | None) -> None:
        self._device = get_device()
        if amp == "auto":
            amp = "bf16" if self._device == "cpu" else "fp16"
        if amp and amp not in _DTYPES:
            raise ConfigError(f"amp={amp!r} is none of auto, fp16 and bf16.")
        self.dtype = _DTYPES[amp] if amp else torch.float32
        self.scaler: Any
        if hasattr(torch.amp, "GradScaler"):
            self.scaler = torch.amp.GradScaler(self._device, enabled=amp == "fp16")
        elif amp == "fp16" and self._device == "cpu":
            raise ConfigError(f"fp16 on a CPU needs torch 2.3. Use {option('amp', 'bf16')}.")
        else:
            self.scaler = torch.cuda.amp.GradScaler(enabled=amp == "fp16")

    def autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self._device, self.dtype if half else None, enabled=half)

    def expects_overflows(self) -> bool:
        """The scaler finds its scale by overflowing. Below 1, the scale is not the cause."""
        return self.scaler.is_enabled() and self.scaler.get_scale() >= 1
