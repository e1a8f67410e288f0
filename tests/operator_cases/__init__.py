"""A model and its inputs for each operator in the table, by name."""

from . import basic, images, numeric, positions

CASES = basic.CASES | numeric.CASES | positions.CASES | images.CASES
