"""Computing only the rows that reach an output: hoist_slices.py, and then skip_padding.py."""
