"""Keeps the results of compilations for later processes."""
