"""The page that `f.report` writes. Python gathers the data, and `scripts/` draw it."""
