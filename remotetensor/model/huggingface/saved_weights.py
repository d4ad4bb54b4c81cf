"""The weights in a folder of `rt.save_pretrained`, and how they fill a model."""

import functools
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from remotetensor._torch.distributed import is_dtensor
from remotetensor._torch.modules import TRANSFORMERS_DTYPE_PLAN, put_own_tensor
from remotetensor.model import file_format
from remotetensor.model.checkpoint_files import Keys
from remotetensor.model.huggingface import classes
from remotetensor.model.huggingface.deferred import deferred, evaluate
from remotetensor.model.parameters import Slot, slots
from remotetensor.weights.identity import standing_in

METHOD = "remotetensor"
"""The `quant_method` in the folder's config."""
FILE_NAME = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
REFUSAL = "import remotetensor before you open this model"
"""The config's `transformers_weights`. Without our quantizer, transformers raises with these words.
It would otherwise skip an unknown method, and `ignore_mismatched_sizes` would give random weights.
"""


class SavedWeights:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, file_format.Reader(path)
        self.index = self._file.index
        self.tensors = self._deferred()

    def _deferred(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name in self._file.names:
            blank, read = self._file.blank(name), functools.partial(self._file.read, name)
            tensors[name] = deferred(blank.shape, blank.dtype, read, name in self.index.quantized)
        return tensors | {name: tensors[first] for name, first in self.index.ties.items()}

    def state_dict(self) -> dict[str, Tensor]:
        transient = set(self.index.transient)
        return {name: x for name, x in self.tensors.items() if name not in transient}

    def keys_in(self, model: nn.Module) -> dict[str, str]:
        """By the name of each of the model's tensors that has the shape of an entry.

        Raises if the file lacks weights that the model must have.
        """
        keys = Keys(model, self.tensors)
        matches = [(slot, keys.keys_of([slot.name])) for slot in slots(model)]
        absent = [slot.name for slot, some in matches if slot.is_persistent and not some]
        classes.require_whole(model, absent, self._path)
        found = ((slot, key) for slot, some in matches for key in some)
        return {
            slot.name: key for slot, key in found if slot.tensor.shape == self.tensors[key].shape
        }

    def is_quantized(self, key: str) -> bool:
        return self.index.ties.get(key, key) in self.index.quantized

    def fill(self, model: nn.Module, keys: dict[str, str], saved_dtype: str | None) -> None:
        """With deferred tensors, after transformers has loaded it. `keys` is from `keys_in`."""
        dtype: torch.dtype = model.config.dtype  # type: ignore[assignment]
        is_converted = dtype != getattr(torch, str(saved_dtype), None)
        plan = getattr(model, TRANSFORMERS_DTYPE_PLAN)(dtype)
        made: dict[tuple[int, int], Tensor] = {}
        # Some models' initializers write to the tensors that transformers was given.
        tensors, used = self._deferred(), set()
        for slot in slots(model):
            # transformers has cut a shard out of its deferred tensor.
            if (key := keys.get(slot.name)) is None or is_dtensor(slot.tensor):
                continue
            old, source = slot.tensor, tensors[key]
            if not slot.is_persistent:
                new = old if is_converted else _as_saved(slot, source)
            elif (new := made.get((id(old), id(source)))) is None:  # type: ignore[assignment]
                wanted = source.dtype
                if is_converted:
                    wanted = _planned(slot, plan, dtype) if self.is_quantized(key) else old.dtype
                new = source.to(wanted, copy=id(source) in used)  # The model decides what is tied.
                new = standing_in(new.detach(), old).requires_grad_(old.requires_grad)
                made[id(old), id(source)] = new
                used.add(id(source))
            put_own_tensor(slot.module, slot.attribute, new)


def _planned(slot: Slot, plan: dict[str, torch.dtype], dtype: torch.dtype) -> torch.dtype:
    """transformers keeps some layers in float32 when the rest is 16 bits."""
    patterns = (x for x in plan if re.search(x.replace("*", ".*"), slot.name))
    return plan.get(next(patterns, ""), dtype)


def _as_saved(slot: Slot, source: Tensor) -> Tensor:
    """A buffer that the model computes, such as rotary frequencies, follows the config. But if
    `Module.to` had rounded it, it is rounded again."""
    if source.dtype == slot.tensor.dtype:
        return slot.tensor
    rounded = slot.tensor.to(source.dtype)
    return rounded if torch.equal(rounded, evaluate(source)) else slot.tensor
