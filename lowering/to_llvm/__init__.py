"""Lowers level 3 to machine code. Start at translation.py."""
