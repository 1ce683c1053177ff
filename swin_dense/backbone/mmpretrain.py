"""The arguments of mmpretrain's `SwinTransformer` and `SwinTransformerV2`, as SwinDense's own.

Its defaults are not mmdet's: it returns the last map alone, and does not shift a map that is no
larger than the window. An argument that only mmpretrain has, such as `img_size`, selects them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from . import options as check
from .weights.architecture import SIZES

Init = TypeVar("Init", bound=Callable[..., None])

_SHORT_NAMES = {name[0]: name for name in SIZES}
# SwinDense has only mmpretrain's default for each of these.
_FIXED = dict(out_after_downsample=False, interpolate_mode="bicubic", patch_cfg={})
_OWN_ARGUMENTS = {"img_size", "pad_small_map", "stage_cfgs", *_FIXED}
# mmpretrain applies these to fewer layers than mmdet and SwinDense do.
_NARROWER = dict(drop_rate=0, norm_cfg=dict(type="LN"))


def accepts_mmpretrain_arguments(init: Init) -> Init:
    @wraps(init)
    def translating_init(self: Any, arch: Any = "tiny", **arguments: Any) -> None:
        is_short = isinstance(arch, str) and arch.lower() in _SHORT_NAMES
        if is_short or isinstance(arch, Mapping) or _OWN_ARGUMENTS & arguments.keys():
            init(self, **_translate(arch, arguments))
        else:
            init(self, arch, **arguments)

    return cast(Init, translating_init)


def _translate(arch: Any, given: dict[str, Any]) -> dict[str, Any]:
    is_v2 = given.get("variant") == "v2"
    for name, default in (_FIXED | _NARROWER).items():
        if (value := given.pop(name, default)) != default:
            check.refuse(name, value, f"of mmpretrain's values, only {default!r} is built")
    given.pop("norm_eval", None)  # it is for batch norms, and Swin has none
    given = _size_arguments(arch) | given
    stages = len(given.get("depths") or SIZES["tiny"].depths)

    windows = check.window_sizes(given.get("window_size", 8 if is_v2 else 7), stages)
    windows = _apply_stage_cfgs(given.pop("stage_cfgs", {}), windows)
    given["window_size"] = windows if len(set(windows)) > 1 else windows[0]
    if is_v2:  # mmpretrain reads a 0 as the stage's own window, whatever the weights record
        name = "pretrained_window_sizes"
        pretrained = check.integers(name, given.get(name, [0] * stages), 0)
        given[name] = [size or own for size, own in zip(pretrained, windows, strict=False)]
    frozen = check.integer("frozen_stages", given.get("frozen_stages", -1), -1, stages - 1)
    given["frozen_stages"] = frozen + 1 if frozen >= 0 else -1  # its 0 includes the first stage
    defaults = dict(
        out_indices=(stages - 1,),
        shift_small_maps=check.flag("pad_small_map", given.pop("pad_small_map", False)),
        pretrain_img_size=check.pair("img_size", given.pop("img_size", 256 if is_v2 else 224)),
    )
    return defaults | given


def _size_arguments(arch: Any) -> dict[str, Any]:
    if not isinstance(arch, Mapping):
        name = arch.lower() if isinstance(arch, str) else arch
        return dict(arch=_SHORT_NAMES.get(name, name))
    size = dict(arch)
    extra_norms = size.pop("extra_norm_every_n_blocks", 0)
    if extra_norms or size.keys() != {"embed_dims", "depths", "num_heads"}:
        check.refuse("arch", arch, "give embed_dims, depths and num_heads, and no extra norms")
    return size


def _apply_stage_cfgs(stage_cfgs: Any, windows: tuple[int, ...]) -> tuple[int, ...]:
    """Returns each stage's window, which is all that mmpretrain's configs set this way."""
    each = stage_cfgs if isinstance(stage_cfgs, Sequence) else [stage_cfgs] * len(windows)
    remedy = "give dict(block_cfgs=dict(window_size=...)), or a list with one for each stage"
    try:
        blocks = [dict(stage.get("block_cfgs", {})) for stage in each]
        changed = [b.pop("window_size", own) for b, own in zip(blocks, windows, strict=True)]
    except (AttributeError, TypeError, ValueError):
        check.refuse("stage_cfgs", stage_cfgs, remedy)
    if any(blocks) or any(stage.keys() - {"block_cfgs"} for stage in each):
        check.refuse("stage_cfgs", stage_cfgs, remedy)
    return check.integers("stage_cfgs", changed)
