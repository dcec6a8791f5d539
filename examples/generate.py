"""Answers a question with SmolLM2: python examples/generate.py "Why is the sky blue?" """

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import anyshape

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

model = anyshape.accelerate(
    AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), precision="int8"
)
tokenizer, chat = AutoTokenizer.from_pretrained(NAME), [{"role": "user", "content": sys.argv[1]}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
model.generate(**prompt, max_new_tokens=200, streamer=TextStreamer(tokenizer, skip_prompt=True))
