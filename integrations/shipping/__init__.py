"""`stepwell compile NAME`: a published model as its card describes it, with its tokenizer."""
