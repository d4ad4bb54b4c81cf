"""A GGUF file as transformers' config and a state dict of deferred tensors."""

import contextlib
import copy
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from remotetensor.model.huggingface import classes
from remotetensor.model.huggingface.deferred import deferred, evaluate, from_entry
from remotetensor.model.huggingface.gguf import rope, unread
from remotetensor.model.huggingface.gguf.converters import converted
from remotetensor.model.huggingface.gguf.header import Header, Kind, Skipped, TensorInfo
from remotetensor.model.huggingface.gguf.processors import processed
from remotetensor.model.huggingface.repository import Repository
from remotetensor.weights.offloaded.files import CheckpointFile
from remotetensor.weights.offloaded.safetensors_header import DTYPES, Entry
from remotetensor.weights.quantized import gguf_blocks

_FLOAT_KINDS = ("F32", "F16", "BF16")
# The settings that size a model's tensors. A context's length does not.
_SIZE = re.compile(r"(_count|_count_kv|(?<!context)_length|vocab_size|\.ssm\..*)$")


class GgufCheckpoint:
    """Whatever is wrong with the file raises ValueError."""

    def __init__(self, path: Path) -> None:
        kinds, self._file = _kinds(), CheckpointFile(path)
        with self._refusing():
            self._header = Header(self._file, kinds)
            self._architecture = _architecture_of(self._header)
            _check_settings(self._header, self._architecture)
            prefix, metadata = f"{self._architecture}.", self._header.metadata.items()
            self._settings = {
                k.removeprefix(prefix): x for k, x in metadata if k.startswith(prefix)
            }
            self._config = _config_of(self._header)

    def resolve(
        self, repository: Repository, model_class: type | None, options: dict[str, Any]
    ) -> tuple[Any, Any, dict[str, Any]]:
        """As `classes.resolve`, with the file's config."""
        with self._refusing(but=TypeError):
            return classes.resolve(repository, model_class, options, self._make_config)

    def state_dict(self, model_class: Any, config: Any) -> dict[str, Tensor]:
        """It has all of the model's weights, in their shapes."""
        with self._refusing():
            skeleton = classes.skeleton(model_class, config)
            stored = self._header.tensors.items()
            tensors = {
                name: self._tensor(name, x) for name, x in stored if name not in rope.TENSORS
            }
            if self._has_converters():
                tensors = converted(tensors, self._architecture, skeleton)
            else:
                tensors = processed(tensors, self._architecture, self._config, skeleton)
            _check_whole(tensors, skeleton)
            unread.check_all_used(tensors, skeleton)
            rope.check_widths(skeleton, self._settings)
        return tensors

    def _make_config(self, config_class: Any, options: dict[str, Any]) -> Any:
        from transformers import CONFIG_MAPPING

        config_class = config_class or CONFIG_MAPPING[self._config["model_type"]]
        settings = self._config | {"dtype": self._dtype()}
        stored = {name: x for name, x in self._header.tensors.items() if name in rope.TENSORS}
        divisors = {name: evaluate(self._tensor(name, x)) for name, x in stored.items()}
        theirs = config_class.from_dict(copy.deepcopy(settings))
        settings |= unread.config_changes(theirs, self._settings, divisors, options)
        return config_class.from_dict(settings, return_unused_kwargs=True, **options)

    def _has_converters(self) -> bool:
        from transformers.integrations.gguf.utils import is_gguf_arch_supported

        return bool(is_gguf_arch_supported(self._architecture))

    def _dtype(self) -> torch.dtype:
        """As transformers has it: only its newer path keeps the dtype of a file of floats."""
        kinds = {tensor.kind.name for tensor in self._header.tensors.values()}
        if not (self._has_converters() and kinds.issubset(_FLOAT_KINDS)):
            return torch.float32
        dtype: torch.dtype = DTYPES[max(kinds, key=_FLOAT_KINDS.index)]
        return dtype

    def _tensor(self, name: str, info: TensorInfo) -> Tensor:
        kind, place = info.kind.name, (self._file, self._header.data_start + info.offset, info.size)
        if kind in _FLOAT_KINDS:
            return from_entry(name, Entry(*place, kind, DTYPES[kind], info.shape))
        rows = info.shape[:-1]
        data = from_entry(
            name, Entry(*place, kind, torch.uint8, (*rows, info.size // math.prod(rows)))
        )
        label = f"{name!r} in {self._file.path}"

        def read() -> Tensor:
            if len(rows) in (1, 2):
                return gguf_blocks.weight_from_blocks(kind, evaluate(data), torch.float32, label)
            matrix = evaluate(data).view(math.prod(rows), -1)
            weight = gguf_blocks.weight_from_blocks(kind, matrix, torch.float32, label)
            return weight.to_torch().view(info.shape)

        return deferred(info.shape, torch.float32, read, quantized=len(rows) in (1, 2))

    @contextlib.contextmanager
    def _refusing(self, but: type[Exception] = OSError) -> Iterator[None]:
        try:
            yield
        except (ImportError, MemoryError, OSError, but):
            raise
        except ValueError as error:
            raise ValueError(f"cannot load {self._file.path}: {error}") from None
        except Exception as error:  # transformers can raise anything on a damaged setting.
            raise ValueError(
                f"cannot load {self._file.path}: transformers makes no model of its settings and "
                f"tensors ({type(error).__name__}: {error})"
            ) from error


def _kinds() -> dict[int, Kind]:
    try:
        import gguf
    except ImportError as error:
        raise ImportError("loading a GGUF file needs the gguf package: pip install gguf") from error
    return {
        kind.value: Kind(kind.name, *sizes)
        for kind, sizes in gguf.GGML_QUANT_SIZES.items()
        if kind.name in (*_FLOAT_KINDS, *gguf_blocks.QUANTIZED_KINDS)
    }


def _architecture_of(header: Header) -> str:
    if not isinstance(architecture := header.metadata.get("general.architecture"), str):
        raise ValueError("it names no architecture")
    return architecture


def _check_settings(header: Header, architecture: str) -> None:
    """Before anything builds that many layers, or a table of that size."""
    if not header.tensors:
        raise ValueError("it holds no tensors")
    largest = max(math.prod(tensor.shape) for tensor in header.tensors.values())
    for key, value in header.metadata.items():
        if not key.startswith(f"{architecture}."):
            continue
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{key} is {value}")
        if _SIZE.search(key):
            most = len(header.tensors) if key.endswith("block_count") else largest
            for size in value if isinstance(value, tuple) else (value,):
                if not isinstance(size, int | float) or not 0 <= size <= most:
                    raise ValueError(f"{key} is {size!r}, which its tensors cannot hold")


def _config_of(header: Header) -> dict[str, Any]:
    """transformers reads an outline of the file, and so is spared the vocabulary."""
    from transformers import PreTrainedConfig

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "outline.gguf").write_bytes(header.outline())
        config, _ = PreTrainedConfig.get_config_dict(folder, gguf_file="outline.gguf")
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, Skipped) and config.get("vocab_size") == 0:
        config["vocab_size"] = tokens.length
    return config


def _check_whole(tensors: dict[str, Tensor], skeleton: Any) -> None:
    """transformers would leave a missing weight random."""
    ties, wanted = skeleton.all_tied_weights_keys, skeleton.state_dict()
    present = {ties.get(name, name) for name in tensors}
    if missing := [name for name in wanted if ties.get(name, name) not in present]:
        more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"a tensor of {type(skeleton).__name__} is missing: {missing[0]}{more}")
    for name, blank in wanted.items():
        if name in tensors and tensors[name].shape != blank.shape:
            raise ValueError(
                f"its tensor for {name} has the shape {tuple(tensors[name].shape)}, but the config "
                f"that transformers reads from it needs {tuple(blank.shape)}. If the file is "
                "sound, give the setting that differs, such as `head_dim`, as an option"
            )
