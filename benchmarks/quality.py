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
QUANTIZE_SECONDS = 10
OTHER_MODELS = {"SmolLM2-360M": LARGER_SMOLLM, "gpt2": GPT2, "t5-small": "google-t5/t5-small"}


class Reference(NamedTuple):
    model: Any
    windows: Tensor
    log_probabilities: Tensor

    def compare(self, logits: Tensor) -> tuple[float, float]:
        """The mean KL divergence, and the share of places where the top token is the same."""
        expected, actual = self.log_probabilities, logits.log_softmax(1)
        divergence = F.kl_div(actual, expected, reduction="batchmean", log_target=True)
        return float(divergence), float((actual.argmax(1) == expected.argmax(1)).float().mean())


def _logits(model: Any, windows: Tensor) -> Tensor:
    """An encoder-decoder is made to repeat its input."""
    results = []
    with torch.inference_mode():
        for window in windows.unsqueeze(1):
            inputs = {"input_ids": window}
            if model.config.is_encoder_decoder:
                inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(window)
            results += plain_tensors(model(**inputs, use_cache=False).logits[0])
    return torch.cat(results)


@lru_cache(maxsize=1)
def _reference(name: str) -> Reference:
    model = load_pretrained(name, torch.float32)
    windows = story_tokens(name, WINDOWS * WINDOW_TOKENS).view(WINDOWS, WINDOW_TOKENS)
    return Reference(model, windows, _logits(model, windows).log_softmax(1))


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


def _quantized(name: str, format: str, **options: Any) -> tuple[Any, float]:
    """A quantized copy, and how long quantizing it took."""
    model = copy.deepcopy(_reference(name).model)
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
        model, took = _quantized(SMOLLM, self.format, **options)
        divergence, same = reference.compare(_logits(model, reference.windows))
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
        for window in reference.windows.tolist():
            llama.reset()
            llama.eval(window)
            results.append(torch.tensor(llama.scores[:WINDOW_TOKENS]))
        return Row(_cells(*reference.compare(torch.cat(results)), file.stat().st_size, took))


@dataclass(frozen=True)
class Gain:
    name: str
    model: str

    def measure(self, seconds: float) -> Row:
        reference = _reference(self.model)
        model, took = _quantized(self.model, "int4")
        divergence, same = reference.compare(_logits(model, reference.windows))
        cells = _cells(divergence, same, _saved_bytes(model), took)
        for name, weight in model.named_parameters():
            if isinstance(weight, rt.QuantizedWeight):
                original = reference.model.get_parameter(name)
                weight.data = rt.quantize(original, weight.format, transposed=weight.transposed)
        plain, plain_same = reference.compare(_logits(model, reference.windows))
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
            [Gain(*names) for names in OTHER_MODELS.items()],
            seconds=1,
            caption="The default, beside the same formats fitted without the moments of random "
            "tokens. T5's decoder is made to repeat the encoder's input.",
        ),
    ]
