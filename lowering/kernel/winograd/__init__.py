"""Winograd's convolution: the algebra, the sizes, the guard, and the pass that chooses it.

Its schedule is in lowering/to_loops/schedules/products/winograd.py.
"""
