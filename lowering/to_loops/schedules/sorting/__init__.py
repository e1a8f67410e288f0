"""The schedule for sorts, and its two algorithms."""
