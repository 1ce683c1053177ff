"""Fast matmuls, convolution, RoIAlign and NMS, and which path suits a device. Torch only."""
