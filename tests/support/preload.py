"""What the server that forks the commands imports, once for all of them."""

import gc
from importlib import import_module

import_module("tests.support.uninstalled.sitecustomize")
for module in ("training.runs", "inference.checkpoint_model", "cli"):
    import_module(f"swin_dense.{module}")
import_module("torch._dynamo")
gc.freeze()  # a collection in a fork would copy every page
