"""Using a trained model. Only loading a checkpoint imports torch and OpenMMLab."""
