"""The fast paths: the reference form's values with less work, a whole block at a time.

`cpu_block` works tile by tile, within the CPU's caches. `accelerator` makes few launches over the
whole batch, by the steps of `torch_steps` or of `triton_steps`.
"""
