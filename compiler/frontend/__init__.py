"""From a PyTorch model to the `aten` level. Nothing outside this folder imports torch."""
