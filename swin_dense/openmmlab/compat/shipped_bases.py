"""`_base_ = "swin_dense::mask_rcnn_swin_t_coco.py"`: a shipped config as the base of a user's."""

from mmengine.config import Config

from ...shipped import find_config, shipped_configs
from . import repair

_PREFIX = "swin_dense::"


@repair
def find_shipped_bases() -> None:
    """Without this, mmengine takes `PACKAGE::` only from its own list of OpenMMLab projects."""
    upstream = Config._get_cfg_path

    def get_cfg_path(base: str, filename: str) -> tuple[str, str | None]:
        if not base.startswith(_PREFIX):
            return upstream(base, filename)
        folder = next(iter(shipped_configs().values())).parent
        path = folder / f"{base.removeprefix(_PREFIX).removesuffix('.py')}.py"
        if not path.is_file():
            path = find_config(path.stem)  # names the nearest shipped configs
        return str(path), None  # no scope: our types are in mmengine's own registries

    Config._get_cfg_path = staticmethod(get_cfg_path)
