"""What a picture shows: `python image_classification.py PICTURE`."""

import sys

from transformers import pipeline

import stepwell

name = "microsoft/resnet-50"
classify = stepwell.accelerate(pipeline("image-classification", name))

print(classify(sys.argv[1], top_k=3))
