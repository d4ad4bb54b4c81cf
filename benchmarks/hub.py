"""From a model's name to a running model, and through a folder of `rt.save_pretrained`."""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from timeit import Timer
from typing import Any

import torch

import remotetensor as rt
from benchmarks.memory import in_new_process, resident_bytes
from benchmarks.suite import Row, Section
from remotetensor.backend.sizes import format_size
from remotetensor.cli.display import format_seconds
from remotetensor.cli.pretrained import import_transformers
from remotetensor.cli.timing import median_seconds
from remotetensor.cli.workload import weight_bytes

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAVED = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": LANGUAGE_MODEL,
    "whisper-tiny": "openai/whisper-tiny",
    "t5-small": "google-t5/t5-small",
    "distilbert sst-2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "all-MiniLM-L6-v2": "sentence-transformers/all-MiniLM-L6-v2",
}


def _generate_alone(options: dict[str, Any]) -> tuple[int, int, int, float, str]:
    transformers = import_transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    transformers.LlamaForCausalLM  # noqa: B018  An idle process has imported the model's code.
    idle, start = resident_bytes("VmRSS"), time.perf_counter()
    model = rt.from_pretrained(LANGUAGE_MODEL, **options)
    seconds = time.perf_counter() - start
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    peak, largest = resident_bytes("VmHWM") - idle, max(x.nbytes for x in model.parameters())
    return peak, weight_bytes(model), largest, seconds, tokenizer.decode(tokens[0])


@dataclass(frozen=True)
class FromName:
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.options.items())

    def measure(self, seconds: float) -> Row:
        peak, size, largest, loading, text = in_new_process(_generate_alone, self.options)
        cells = {"Peak over idle": format_size(peak), "Loading": format_seconds(loading)}
        if "max_memory" in self.options:
            return Row(cells, agrees="Paris" in text)
        limit = 1.5 * size + largest
        cells |= {"Weights": format_size(size), "Limit": format_size(limit)}
        return Row(cells, "over its limit" if peak > limit else "", "Paris" in text)


def _output(model: Any) -> torch.Tensor:
    tokens = torch.arange(1000, 1012)[None]
    inputs = {"input_ids": tokens}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.linspace(-1, 1, 80 * 3000).view(1, 80, 3000)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad():
        output: torch.Tensor = model(**inputs)[0].to_torch()
    return output


@dataclass(frozen=True)
class RoundTrip:
    name: str

    def measure(self, seconds: float) -> Row:
        import_transformers()
        model = rt.from_pretrained(SAVED[self.name], weights="int4")
        with tempfile.TemporaryDirectory() as folder:
            rt.save_pretrained(model, folder)
            file = Path(folder, "model.safetensors")
            opens = [lambda: rt.from_pretrained(folder), lambda: model.from_pretrained(folder)]
            agrees = all(torch.equal(_output(each()), _output(model)) for each in opens)
            contenders = [Timer(x) for x in (file.read_bytes, *opens)]
            times = map(format_seconds, median_seconds(contenders, seconds))
            cells = {"Size": format_size(file.stat().st_size)}
        cells |= zip(("Reading", "rt.from_pretrained", "transformers"), times, strict=True)
        return Row(cells | {"Outputs": "same" if agrees else "other"}, agrees=agrees)


def sections(options: argparse.Namespace) -> list[Section]:
    ways: list[dict[str, Any]] = [
        {"weights": "int4"},
        {"weights": "int4", "dtype": "float32"},
        {"max_memory": "200MiB"},
    ]
    return [
        Section(
            "From a name",
            list(map(FromName, ways)),
            seconds=0,
            caption="SmolLM2-360M is loaded and generates 16 tokens, in a process of its own. The "
            "limit is 1.5 times the weights plus the largest float tensor.",
        ),
        Section(
            "Opening a saved folder",
            list(map(RoundTrip, SAVED)),
            seconds=4,
            caption="With int4 weights, from the system's page cache.",
        ),
    ]
