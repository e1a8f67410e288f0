"""Runs the model, or a graph, in PyTorch, so that results can be compared."""
