"""The page that `f.report` writes. Python gathers the data, and the scripts here draw it."""
