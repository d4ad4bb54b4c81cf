"""How far quantizing moves a model's predictions, beside llama.cpp: `pip install .[peers]`."""

import argparse
import copy
import tempfile
import time
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import remotetensor as rt
from benchmarks.models import GPT2, SMOLLM
from benchmarks.peers.generation import LARGER_SMOLLM
from benchmarks.peers.gguf_file import write_quantized
from benchmarks.peers.turns import import_peer
from benchmarks.suite import Row, Section
from benchmarks.workloads import story_tokens
from remotetensor.cli.display import format_seconds
from remotetensor.cli.pretrained import import_transformers, load_pretrained
from remotetensor.testing.agreement import plain_tensors

WINDOWS, WINDOW_TOKENS = 4, 512
CALIBRATION_WINDOWS = 8
PASSAGE_TOKENS = 32
QUANTIZE_SECONDS = 10
T5 = "google-t5/t5-small"


class Reference(NamedTuple):
    model: Any
    calls: list[dict[str, Tensor]]
    log_probabilities: Tensor

    def compare(self, logits: Tensor) -> tuple[float, float]:
        """The mean KL divergence, and the share of places where the top token is the same."""
        expected, actual = self.log_probabilities, logits.log_softmax(1)
        divergence = F.kl_div(actual, expected, reduction="batchmean", log_target=True)
        return float(divergence), float((actual.argmax(1) == expected.argmax(1)).float().mean())


def _logits(model: Any, calls: list[dict[str, Tensor]]) -> Tensor:
    with torch.inference_mode():
        results = [model(**inputs, use_cache=False).logits for inputs in calls]
        return torch.cat([logits.flatten(0, 1) for logits in plain_tensors(results)])


@lru_cache(maxsize=1)
def _reference(name: str, prompt: str = "") -> Reference:
    """An encoder-decoder follows its own float answers to the prompt, or else repeats its input."""
    model, story = load_pretrained(name, torch.float32), story_tokens(name, WINDOWS * WINDOW_TOKENS)
    windows = story.view(WINDOWS, 1, WINDOW_TOKENS)
    if prompt:
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(name)
        passages = [f"{prompt} {tokenizer.decode(x)}" for x in story.view(-1, PASSAGE_TOKENS)]
        inputs = dict(tokenizer(passages, return_tensors="pt", padding=True))
        answers = model.generate(
            **inputs, min_new_tokens=PASSAGE_TOKENS, max_new_tokens=PASSAGE_TOKENS
        )
        calls = [inputs | {"decoder_input_ids": answers[:, :-1]}]
    elif model.config.is_encoder_decoder:
        shifted = model.prepare_decoder_input_ids_from_labels
        calls = [{"input_ids": x, "decoder_input_ids": shifted(x)} for x in windows]
    else:
        calls = [{"input_ids": x} for x in windows]
    return Reference(model, calls, _logits(model, calls).log_softmax(1))


def _calibration(name: str) -> list[Tensor]:
    """The opening of each topic of Python's `help()`: English that is nothing like the story."""
    text = " ".join(word for topic in topics.values() for word in topic.split()[:100])
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(name)
    count = CALIBRATION_WINDOWS * WINDOW_TOKENS
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=count).input_ids
    return list(tokens.split(WINDOW_TOKENS, dim=1))


def _saved_bytes(model: torch.nn.Module) -> int:
    with tempfile.TemporaryDirectory() as folder:
        rt.save(model, path := Path(folder, "model.safetensors"))
        return path.stat().st_size


def _quantized(reference: Reference, format: str, **options: Any) -> tuple[Any, float]:
    """A quantized copy, and how long quantizing it took."""
    model = copy.deepcopy(reference.model)
    start = time.perf_counter()
    rt.accelerate(model, weights=format, **options)
    return model, time.perf_counter() - start


def _cells(divergence: float, same: float, size: int, seconds: float) -> dict[str, str]:
    return {
        "KL divergence": f"{divergence:.4f}",
        "Same top token": f"{same:.1%}",
        "File": f"{size / 1e6:.1f} MB",
        "Quantizing": format_seconds(seconds),
    }


@dataclass(frozen=True)
class Ours:
    name: str
    format: str
    most_divergence: float
    is_calibrated: bool = False

    def measure(self, seconds: float) -> Row:
        reference = _reference(SMOLLM)
        options = {"calibration": _calibration(SMOLLM)} if self.is_calibrated else {}
        model, took = _quantized(reference, self.format, **options)
        divergence, same = reference.compare(_logits(model, reference.calls))
        missed = {
            f"over {self.most_divergence}": divergence > self.most_divergence,
            f"over {QUANTIZE_SECONDS} s": took > QUANTIZE_SECONDS and not self.is_calibrated,
        }
        cells = _cells(divergence, same, _saved_bytes(model), took)
        return Row(cells, ", ".join(flag for flag, is_missed in missed.items() if is_missed))


@dataclass(frozen=True)
class LlamaCpp:
    format: str
    exports: Path = field(kw_only=True)

    @property
    def name(self) -> str:
        return f"llama.cpp {self.format}"

    def measure(self, seconds: float) -> Row:
        reference = _reference(SMOLLM)
        file = self.exports / f"{Path(SMOLLM).name}-{self.format}.gguf"
        took = write_quantized(reference.model, self.format, file)
        llama = import_peer("llama_cpp").Llama(
            str(file),
            n_ctx=WINDOW_TOKENS,
            n_threads_batch=torch.get_num_threads(),
            logits_all=True,
            verbose=False,
        )
        results = []
        for inputs in reference.calls:
            llama.reset()
            llama.eval(inputs["input_ids"][0].tolist())
            results.append(torch.tensor(llama.scores[:WINDOW_TOKENS]))
        return Row(_cells(*reference.compare(torch.cat(results)), file.stat().st_size, took))


@dataclass(frozen=True)
class Gain:
    name: str
    model: str
    prompt: str = ""

    def measure(self, seconds: float) -> Row:
        reference = _reference(self.model, self.prompt)
        model, took = _quantized(reference, "int4")
        divergence, same = reference.compare(_logits(model, reference.calls))
        cells = _cells(divergence, same, _saved_bytes(model), took)
        for name, weight in model.named_parameters():
            if isinstance(weight, rt.QuantizedWeight):
                original = reference.model.get_parameter(name)
                weight.data = rt.quantize(original, weight.format, transposed=weight.transposed)
        plain, plain_same = reference.compare(_logits(model, reference.calls))
        cells |= {
            "KL, without moments": f"{plain:.4f}",
            "Same top token, without": f"{plain_same:.1%}",
            "Gain": f"{plain / divergence:.2f}x",
        }
        return Row(cells, "worse than without moments" if divergence > plain else "")


def sections(options: argparse.Namespace) -> list[Section]:
    peer = partial(LlamaCpp, exports=options.exports)
    return [
        Section(
            "Quantized SmolLM2-135M's predictions",
            [
                Ours("int8", "int8", 0.01),
                peer("Q8_0"),
                Ours("int4", "int4", 0.055),
                Ours("int4 with calibration", "int4", 0.055, is_calibrated=True),
                *map(peer, ("Q4_0", "Q4_K_M", "IQ4_NL")),
            ],
            seconds=1,
            caption=f"Against torch in float32, on {WINDOWS} windows of {WINDOW_TOKENS} tokens "
            "from Lewis Carroll's Alice's Adventures in Wonderland. The calibration is "
            f"{CALIBRATION_WINDOWS} windows of Python's help text. llama.cpp has no importance "
            "matrix, and in Q4_K_M it gives a wider type to rows that are not a multiple of 256.",
        ),
        Section(
            "Other models' predictions in int4",
            [
                Gain("SmolLM2-360M", LARGER_SMOLLM),
                Gain("gpt2", GPT2),
                Gain("t5-small, translating", T5, "translate English to German:"),
                Gain("t5-small, repeating", T5),
            ],
            seconds=1,
            caption="The default, beside the same formats fitted without the moments of random "
            f"tokens. T5 translates passages of {PASSAGE_TOKENS} tokens, or is made to repeat each "
            "window, which it was not trained for. A hundredth of the tokens give 40% of that row.",
        ),
    ]
