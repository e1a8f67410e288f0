"""From a model to a function. Start at pipeline.py."""
