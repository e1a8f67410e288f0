"""Chains of kernels that run on one band of an image after another: the plan, and the pass.

The schedule is in lowering/to_loops/schedules/bands.py.
"""
