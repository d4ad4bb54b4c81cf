"""T5 and Whisper, through `generate` and in CTranslate2, with the same number of tokens forced."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers.ours import judged, models
from benchmarks.peers.turns import import_peer, median_seconds_apart
from benchmarks.suite import Row
from benchmarks.workloads import STORY
from remotetensor.cli.display import format_seconds
from remotetensor.cli.pretrained import import_transformers

Peer = Callable[[], list[Any]]  # Gives the new tokens.


def _exactly(count: int) -> dict[str, object]:
    return {"do_sample": False, "num_beams": 1, "min_new_tokens": count, "max_new_tokens": count}


class T5:
    name, new_tokens = "google-t5/t5-small", 48

    @cached_property
    def _source(self) -> Any:
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(self.name)
        text = f"translate English to German: {STORY.read_text()}"
        return tokenizer(text, return_tensors="pt", truncation=True, max_length=self.new_tokens)

    def generate(self, model: Any) -> torch.Tensor:
        tokens: torch.Tensor = model.generate(**self._source, **_exactly(self.new_tokens))
        return tokens[:, 1:]

    def peer(self, folder: Path, **settings: object) -> Peer:
        translate = partial(
            import_peer("ctranslate2").Translator(str(folder), **settings).translate_batch,
            [self._source.tokens()],
            beam_size=1,
            min_decoding_length=self.new_tokens,
            max_decoding_length=self.new_tokens,
        )
        return lambda: translate()[0].hypotheses[0]


class Whisper:
    name, new_tokens = "openai/whisper-tiny", 64
    PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")

    @cached_property
    def _features(self) -> Any:
        """Of noise: the work does not depend on what is said."""
        extractor = import_transformers().WhisperFeatureExtractor()
        sound = 0.1 * torch.randn(extractor.n_samples, generator=torch.Generator().manual_seed(0))
        features = extractor(sound.numpy(), sampling_rate=16_000, return_tensors="pt")
        return features.input_features.contiguous()

    def generate(self, model: Any) -> torch.Tensor:
        settings = _exactly(self.new_tokens) | {"language": "en", "task": "transcribe"}
        tokens: torch.Tensor = model.generate(self._features, **settings)
        return tokens

    def peer(self, folder: Path, **settings: object) -> Peer:
        ctranslate2 = import_peer("ctranslate2")
        end = import_transformers().AutoConfig.from_pretrained(self.name).eos_token_id
        transcribe = partial(
            ctranslate2.models.Whisper(str(folder), **settings).generate,
            ctranslate2.StorageView.from_array(self._features.numpy()),
            [list(self.PROMPT)],
            beam_size=1,
            max_length=2 * self.new_tokens,  # It keeps half for the prompt.
            suppress_tokens=[-1, end],  # The model's own list, and the end: it has no least length.
        )
        return lambda: transcribe()[0].sequences_ids[0]


@dataclass(frozen=True)
class EncoderDecoder:
    name: str
    task: T5 | Whisper
    weights: str | None
    floor: float
    exports: Path = field(kw_only=True)

    def measure(self, seconds: float) -> Row:
        peer, ours = self._peer(), models(self.task.name, self.weights)
        same = ours.same_tokens(self.task.generate)
        counts = {len(peer()), same.numel()}
        if counts != {self.task.new_tokens}:
            raise RuntimeError(f"both sides must make {self.task.new_tokens} tokens, not {counts}")
        own = partial(self.task.generate, ours.captured)
        times = median_seconds_apart({"CTranslate2": peer, "Ours": own}, seconds)
        cells = {name: format_seconds(time) for name, time in times.items()}
        return judged(cells, times["CTranslate2"] / times["Ours"], self.floor, same)

    def _peer(self) -> Peer:
        format = self.weights or "float32"
        folder = self.exports / f"{Path(self.task.name).name}-{format}-ctranslate2"
        if not (folder / "model.bin").exists():
            converter = import_peer("ctranslate2").converters.TransformersConverter(self.task.name)
            converter.convert(str(folder), quantization=format, force=True)
        return self.task.peer(folder, compute_type=format, intra_threads=torch.get_num_threads())
