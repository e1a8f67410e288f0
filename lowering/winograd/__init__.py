"""Winograd's convolution: the algebra, the sizes, and the pass that chooses it.

Its schedule is schedules/winograd.py.
"""
