"""fuse-dequantise: weights that arrive quantised are multiplied and looked up as stored."""
