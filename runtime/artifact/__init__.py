"""The `.stepwell` file, and pickles. docs/format.md describes the format."""
