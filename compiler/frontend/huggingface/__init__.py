"""Loads models of transformers, and makes a step of generation from a decoder."""
