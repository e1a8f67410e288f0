"""The commands `stepwell` and `stepwell-opt`."""
