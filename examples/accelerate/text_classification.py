"""The sentiment of texts."""

from transformers import pipeline

import stepwell

name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
classify = stepwell.accelerate(pipeline("text-classification", name))

print(classify(["What a fine well!", "The water was foul."], batch_size=2))
