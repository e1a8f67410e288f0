"""Level 1 to level 2: each operator becomes a formula. Start at lower.py."""
