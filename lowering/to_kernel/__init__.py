"""Lowers the `aten` level to the `kernel` level, each operator to a formula. Start at lower.py."""
