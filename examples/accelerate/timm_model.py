"""A model of timm: `python timm_model.py PICTURE`."""

import sys

import timm
import torch
from PIL import Image

import stepwell

model = stepwell.accelerate(timm.create_model("resnet18.a1_in1k", pretrained=True).eval())
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

with torch.no_grad():
    scores = model(prepare(Image.open(sys.argv[1]).convert("RGB"))[None])
print(timm.data.ImageNetInfo().index_to_description(int(scores.argmax())))
