"""A checkpoint's quantized layers: their tensors, and the modules that they are for."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from remotetensor.model.huggingface.deferred import deferred, evaluate
from remotetensor.model.huggingface.prequantized.groups import Grid, Groups


class Checkpoint:
    """A state dict, in which each quantized layer's tensors are replaced by its weight."""

    def __init__(self, tensors: dict[str, Tensor], skeleton: Any) -> None:
        """`skeleton` is the model, built on the meta device."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        self.tensors, self._skeleton = dict(tensors), skeleton
        self._modules = dict(skeleton.named_modules(remove_duplicate=False))
        conversions = get_model_conversion_mapping(skeleton)
        self._renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self._converters = [x for x in conversions if not isinstance(x, WeightRenaming)]

    def layers(self, *parts: str) -> Iterator["Layer"]:
        """Those that have any of these tensors."""
        split = (key.rpartition(".") for key in self.tensors)
        for name in dict.fromkeys(name for name, _, part in split if part in parts):
            yield self.layer(name)

    def layer(self, name: str) -> "Layer":
        renamed = f"{name}.weight"
        for renaming in self._renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        is_converted = any(x.rename_source_key(renamed)[1] for x in self._converters)
        renamed, prefix = renamed.removesuffix(".weight"), f"{self._skeleton.base_model_prefix}."
        names = (y for x in (renamed, name) for y in (x, x.removeprefix(prefix), prefix + x))
        module = next((self._modules[x] for x in names if x in self._modules), None)
        return Layer(self.tensors, name, renamed, module, is_converted)


@dataclasses.dataclass
class Layer:
    _tensors: dict[str, Tensor]
    name: str
    renamed: str
    """What transformers calls it today."""
    module: nn.Module | None
    is_converted: bool
    """Whether transformers fuses, splits or rearranges its weight, as it does an expert's."""

    def error(self, cause: object) -> ValueError:
        return ValueError(f"cannot load the quantized layer {self.name}: {cause}")

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._tensors

    def wants(self, part: str) -> bool:
        """Whether its module has a tensor of this name."""
        return isinstance(getattr(self.module, part, None), Tensor)

    def take(self, part: str, dtypes: Collection[torch.dtype], dims: int | None = None) -> Tensor:
        """Removes it from the checkpoint."""
        if not self.has(part):
            raise self.error(f"its {part} is missing")
        tensor = self._tensors.pop(f"{self.name}.{part}")
        if tensor.dtype not in dtypes:
            raise self.error(f"its {part} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if not tensor.numel() or dims not in (None, tensor.dim()):
            raise self.error(f"its {part} cannot have the shape {tuple(tensor.shape)}")
        return tensor

    def grid_for(
        self,
        grids: Sequence[Grid],
        shapes: Callable[[Grid], dict[str, tuple[int, ...]]],
        **parts: Tensor,
    ) -> Grid:
        """The one whose `shapes` the parts have. An error speaks of the first."""
        actual = {part: tuple(tensor.shape) for part, tensor in parts.items()}
        fitting = {grid for grid in grids if shapes(grid) == actual}
        if len(fitting) > 1:
            raise self.error("its shapes fit more than one of the config's settings")
        if fitting:
            return fitting.pop()
        (rows, cols, bits, group_size), expected = grids[0], shapes(grids[0])
        part = next(part for part in actual if actual[part] != expected[part])
        raise self.error(
            f"its {part} has the shape {actual[part]}, but {rows} outputs and {cols} inputs, with "
            f"{bits} bits in groups of {group_size}, make {expected[part]}"
        )

    @property
    def is_transposed(self) -> bool:
        """Whether the first dimension of its module's weight is the inputs'."""
        from transformers.pytorch_utils import Conv1D

        return isinstance(self.module, Conv1D | nn.Embedding)

    def set_weight(self, grid: Grid, read: Callable[[], Groups], transposed: bool = False) -> None:
        """It is float32, in which the values are exact, and transformers converts it."""
        if self.has("weight"):
            raise self.error("it has a float weight as well")
        # A lookup in a table whose groups run down the columns would dequantize all of it.
        quantized = grid.fits_blocks and not (transposed and isinstance(self.module, nn.Embedding))

        def weight() -> Tensor:
            try:
                groups = read()
                groups.check()
            except ValueError as error:
                raise self.error(error) from None
            if quantized:
                return groups.weight(transposed)
            return groups.values().T.contiguous() if transposed else groups.values()

        shape = (grid.cols, grid.rows) if transposed else (grid.rows, grid.cols)
        wanted = None if self.is_converted else getattr(self.module, "weight", None)
        if wanted is not None and wanted.shape != shape:
            raise self.error(f"its weight is {shape}, and the model's is {tuple(wanted.shape)}")
        self._tensors[f"{self.name}.weight"] = deferred(shape, torch.float32, weight, quantized)

    def drop_unused_bias(self) -> None:
        """AutoGPTQ gives a bias of zeros to the layers that have none."""
        if self.has("bias") and not self.wants("bias"):
            key = f"{self.name}.bias"
            if not evaluate(self._tensors[key]).any():
                del self._tensors[key]
            elif self.module is not None:
                raise self.error("it has a bias, and the model's layer has none")
