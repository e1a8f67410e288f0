"""Fusion replaces a load by the formula of the kernel behind it.

That never changes a result, so each pass here decides only where it pays.
"""
