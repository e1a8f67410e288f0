"""Passes that choose the memory layout of images."""
