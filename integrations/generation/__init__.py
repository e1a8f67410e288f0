"""Text from a Hugging Face causal model, around its compiled step."""
