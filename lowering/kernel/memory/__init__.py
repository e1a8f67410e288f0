"""Buffer assignment: where each tensor is stored. Start at planning.py."""
