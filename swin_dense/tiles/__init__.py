"""Cutting an image into overlapping tiles, and joining what was predicted on them."""
