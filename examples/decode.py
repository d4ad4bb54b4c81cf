"""Greedy decoding with one native call for each token, on transformers 5.27 or later."""

import time
from typing import Any

import torch
import transformers

import remotetensor as rt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder:
    """A cache of fixed size keeps every step's shapes the same, so one trace serves them all."""

    def __init__(self, model: Any, longest_text: int) -> None:
        self._model = model
        self._cache = transformers.StaticCache(config=model.config, max_cache_len=longest_text)
        token = torch.zeros(1, 1, dtype=torch.int64)
        with torch.no_grad():
            self._next_token(token)  # The cache allocates when it is first used.
            self._step = rt.trace(self._next_token, token)

    def _next_token(self, tokens: torch.Tensor) -> Any:
        return self._model(tokens, cache=self._cache, logits_to_keep=1).logits.argmax(-1)

    @torch.no_grad()
    def generate(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        """The prompt, of shape [1, length], followed by `count` new tokens."""
        self._cache.reset()
        pieces = [prompt, self._next_token(prompt)]
        for _ in range(count - 1):
            pieces.append(self._step(pieces[-1]))
        return torch.cat(pieces, dim=1)


def main() -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rt.accelerate(model, weights="int8")
    prompt = tokenizer("The capital of France is", return_tensors="pt").input_ids
    decoder, count = Decoder(model, longest_text=128), 32
    decoder.generate(prompt, 2)  # The first prompt changes the model's state, so it traces again.

    start = time.perf_counter()
    tokens = decoder.generate(prompt, count)
    seconds = time.perf_counter() - start
    print(tokenizer.decode(tokens[0]))
    print(f"{count / seconds:.0f} tokens a second")


if __name__ == "__main__":
    main()
