"""Notices writes to weights that were compiled in."""
