"""Predicting on a huge image in overlapping tiles. No torch."""
