"""Traces a model with torch.export, and refuses what cannot be traced."""
