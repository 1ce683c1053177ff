"""Using a trained model. Only loading a checkpoint imports torch and OpenMMLab."""

from .predictor import Predictor

__all__ = ["Predictor"]
