"""Text from a Hugging Face causal model, around one compiled function."""
