"""Winograd's convolution: the algebra, the sizes, the guard, and the pass that chooses it.

Its schedule is schedules/winograd.py.
"""
