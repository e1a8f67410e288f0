"""Finds the sizes for which a traced graph is right."""
