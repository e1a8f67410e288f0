"""Sentence embeddings."""

from sentence_transformers import SentenceTransformer

import stepwell

model = stepwell.accelerate(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"))

texts = ["The well is deep.", "A stepwell has stairs down to the water.", "I like cheese."]
embeddings = model.encode(texts)
print(texts[1 + int(model.similarity(embeddings[0], embeddings[1:]).argmax())])
