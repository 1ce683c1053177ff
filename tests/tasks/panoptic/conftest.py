import swin_dense.openmmlab  # noqa: F401  (mmdet and mmseg cannot be imported before it)
