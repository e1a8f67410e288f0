"""A schedule turns one kind of kernel into tiled vector loops, split into tasks for threads.

Tasks never share an output element, so results do not depend on the number of threads.
"""
