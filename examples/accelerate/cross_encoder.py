"""Ranking passages for a question."""

from sentence_transformers import CrossEncoder

import stepwell

model = stepwell.accelerate(CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"))

passages = ["Cheese is made from milk.", "Most stepwells are in western India."]
scores = model.predict([("Where are stepwells?", passage) for passage in passages])
print(passages[scores.argmax()])
