"""transformers' older GGUF path, whose processors rearrange NumPy arrays.

They cannot take deferred tensors. So they are shown arrays in which each element is its own
address, and the rows of the deferred tensors are then moved as those were.
"""

import bisect
import itertools
from collections.abc import Container, Mapping
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from remotetensor.model.huggingface.deferred import deferred, evaluate

# An address is its row's number times this, plus its column. Rows count from 1, through all the
# tensors, so that what a processor leaves as zeros is no address.
_ROW = 1 << 32
_FEW_COLUMNS = 2


def processed(
    tensors: Mapping[str, Tensor], architecture: str, config: dict[str, Any], skeleton: nn.Module
) -> dict[str, Tensor]:
    """By the model's names. A tensor that has none keeps its own."""
    from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

    processor = TENSOR_PROCESSORS.get(architecture, TensorProcessor)(config=config)
    names, rows = _model_names(skeleton, architecture, processor, tensors), _Rows(tensors)
    joined: dict[str, Tensor] = {}  # What processors store themselves.
    context = {"tensor_key_mapping": names, "parsed_parameters": {"tensors": joined}}

    def shown(name: str, columns: int) -> Any:
        with numpy.errstate(all="ignore"):
            return processor.process(rows.addresses(name, columns), name, **context)

    def computed(name: str, shape: tuple[int, ...]) -> Tensor:
        def read() -> Tensor:
            values = evaluate(tensors[name]).float().numpy()
            return torch.from_numpy(processor.process(values, name, **context).weights.copy())

        return deferred(shape, torch.float32, read)

    found = {}
    for name, tensor in tensors.items():
        columns = tensor.size(-1)
        try:
            result = shown(name, min(columns, _FEW_COLUMNS) if tensor.dim() > 1 else columns)
        except ValueError:  # It takes the number of columns from the config, as Bloom's does.
            result = shown(name, columns)
        # llama.cpp adds the suffix to tensors that have none, such as Gemma 4's layer scalars.
        if new := names.get(result.name) or names.get(str(result.name).removesuffix(".weight")):
            moved = rows.moved(torch.from_numpy(result.weights)) if tensor.dim() > 1 else None
            if moved is None:
                moved = computed(name, shown(name, columns).weights.shape)
            found[new] = moved
        elif result.name is not None:
            found[name] = tensor
    for name, addresses in joined.items():
        if (moved := rows.moved(addresses)) is None:
            raise ValueError(f"a part of {name} is missing, or has the wrong shape")
        found[name] = moved
    return found


class _Rows:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = list(tensors.values())
        self._numbers = {name: number for number, name in enumerate(tensors)}
        counts = (tensor.shape[:-1].numel() for tensor in self._tensors)
        self._firsts = list(itertools.accumulate(counts, initial=1))

    def addresses(self, name: str, columns: int) -> Any:
        number = self._numbers[name]
        rows = numpy.arange(*self._firsts[number : number + 2])
        return rows.reshape(*self._tensors[number].shape[:-1], 1) * _ROW + numpy.arange(columns)

    def moved(self, addresses: Tensor) -> Tensor | None:
        """The tensor that they describe, if that is whole rows, or a matrix of them transposed."""
        if (found := self._gathered(addresses)) is not None or addresses.dim() != 2:
            return found
        found = self._gathered(addresses.T)
        return None if found is None else found.T

    def _gathered(self, addresses: Tensor) -> Tensor | None:
        rows, columns = addresses[..., :1] // _ROW, torch.arange(addresses.size(-1), device="cpu")
        if rows.is_floating_point() or rows.min() < 1:
            return None
        if not torch.equal(addresses, rows * _ROW + columns):
            return None
        rows, sources, used = rows.flatten(), [], 0
        index = torch.empty_like(rows)
        while len(left := rows[rows > 0]):
            number = bisect.bisect_right(self._firsts, int(left[0])) - 1
            first, end = self._firsts[number : number + 2]
            own = (first <= rows) & (rows < end)
            index[own], rows[own] = rows[own] - first + used, 0
            sources.append(self._tensors[number])
            used += end - first
        width = sources[0].size(-1)
        if any(x.size(-1) != width for x in sources) or len(columns) not in (width, _FEW_COLUMNS):
            return None
        whole = sources[0] if len(sources) == 1 else torch.cat([x.view(-1, width) for x in sources])
        if not torch.equal(index, torch.arange(used, device="cpu")):
            whole = whole.view(-1, width).index_select(0, index)
        shape = (*addresses.shape[:-1], width)
        return whole if whole.shape == shape else whole.view(shape)


def _model_names(
    skeleton: Any, architecture: str, processor: Any, stored: Container[str]
) -> dict[str, str]:
    """By the file's. transformers would build its table again for each module, which takes seconds.

    Only modules outside the layers are asked, and only if they hold a tensor not yet found.
    """
    from transformers.modeling_gguf_pytorch_utils import get_gguf_hf_weights_map

    model = architecture, skeleton.config.num_hidden_layers
    names: dict[str, str] = {}
    found: set[str] = set()
    for path, module in skeleton.named_modules():
        prefix = f"{path}." if path else ""
        is_in_layer = any(map(str.isdigit, path.split(".")))
        if not is_in_layer and not found.issuperset(module.state_dict(prefix=prefix)):
            childless = SimpleNamespace(state_dict=module.state_dict, named_children=tuple)
            names = get_gguf_hf_weights_map(childless, processor, *model, prefix) | names
            found = {
                new for old, new in names.items() if old in stored or f"{old}.weight" in stored
            }
    return names
