"""ONNX files that are right at every batch size, height and width. docs/export.md is the manual.

`graph` writes nodes; `layers`, `backbone`, `segmentation` and `detection` restate the models in
them; `check` compares the result with PyTorch; `writing` goes from a checkpoint to a file.
"""
