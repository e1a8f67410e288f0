"""A batch of answers from a chat model."""

from transformers import pipeline

import stepwell

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
generate = stepwell.accelerate(pipeline("text-generation", name, dtype="float32"))

questions = ["What is the capital of France?", "Name a colour."]
chats = [[{"role": "user", "content": question}] for question in questions]
for (result,) in generate(chats, batch_size=2, max_new_tokens=20, do_sample=False):
    print(result["generated_text"][-1]["content"])
