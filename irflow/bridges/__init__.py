"""Front doors for JAX, PyTorch and ONNX."""
