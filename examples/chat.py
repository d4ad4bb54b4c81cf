"""A streaming chat through transformers' own `generate` (5.27 or later). Ctrl-D ends it."""

import sys
from typing import Any

import torch
import transformers

import remotetensor as rt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
rt.accelerate(model, weights="int8", compile=True)

streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
cache = transformers.DynamicCache(config=model.config)
messages: list[dict[str, str]] = []
cached: list[int] = []

print("> ", end="", flush=True)
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    prompt = inputs["input_ids"][0].tolist()
    if prompt[: len(cached)] != cached:  # An answer's text can split into other tokens.
        cache = transformers.DynamicCache(config=model.config)
    text = model.generate(**inputs, cache=cache, streamer=streamer, max_new_tokens=256)[0].tolist()
    cached = text[: cache.get_seq_length()]
    answer = tokenizer.decode(text[len(prompt) :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
    print("> ", end="", flush=True)
