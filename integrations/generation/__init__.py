"""Text generation with a Hugging Face causal model, around its compiled decoding step."""
