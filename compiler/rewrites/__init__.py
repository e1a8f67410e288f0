"""The rewrites on the `aten` level, one in each file. docs/rewrites.md describes them."""
