"""Passes that decide where the elements of images lie."""
