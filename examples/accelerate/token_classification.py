"""The names in a text."""

from transformers import pipeline

import stepwell

name = "dslim/bert-base-NER"
find_names = stepwell.accelerate(pipeline("token-classification", name))

print(find_names("Queen Udayamati built a stepwell in Gujarat.", aggregation_strategy="first"))
