"""ONNX files that are right at every batch size, height and width. docs/export.md is the manual."""
