"""Turns a decomposed graph into the `aten` level, and describes its arguments."""
