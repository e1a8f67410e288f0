"""`stepwell.accelerate`: a copy of a model whose modules run compiled code."""
