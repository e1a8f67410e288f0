"""Level 2 to level 3: each kernel becomes a function of vector loops. Start at lower.py."""
