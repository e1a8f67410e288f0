"""A schedule turns one kind of kernel into tiled vector loops, split into tasks for threads.

Start at schedule.py. registry.py lists them all.
"""
