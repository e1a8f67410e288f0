"""The compiler, from a PyTorch model to a native function. Start at pipeline.py."""
