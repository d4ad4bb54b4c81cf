"""The tuples, dicts and other objects that hold a graph's arguments and results."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remotetensor._torch.tensors import tree_flatten, tree_unflatten
from remotetensor.graph.frontends.proxy import Proxy, copying_proxies

_TORCH_VALUES = (torch.dtype, torch.device, torch.Size)
PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, *_TORCH_VALUES)


def flatten(value: Any) -> tuple[list[Any], Any]:
    """As torch's, except that a size is a leaf: it would be put together again as a tuple."""
    return tree_flatten(value, lambda x: type(x) is torch.Size)


class Template:
    """Makes copies of a value with other tensors in it. It sees into an object only for proxies."""

    def __init__(self, value: Any, proxy_for: Callable[[torch.Tensor], Proxy]) -> None:
        leaves, self._structure = flatten(value)
        self._leaves = [proxy_for(x) if isinstance(x, torch.Tensor) else x for x in leaves]
        self._is_tensor = isinstance(value, torch.Tensor)
        found: dict[int, Any] = {}
        self._convert(lambda proxy: found.setdefault(id(proxy), proxy))
        self.proxies = list(found.values())
        self._positions = {key: index for index, key in enumerate(found)}

    def __call__(self, tensors: Sequence[Any]) -> Any:
        """With these in the places of `proxies`."""
        if self._is_tensor:
            return tensors[0]
        leaves = self._convert(lambda proxy: tensors[self._positions[id(proxy)]])
        return tree_unflatten(leaves, self._structure)

    def _convert(self, convert: Callable[[torch.Tensor], Any]) -> list[Any]:
        def converted(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return convert(leaf)
            if isinstance(leaf, PLAIN_VALUES):
                return leaf
            token = copying_proxies.set(convert)
            try:
                return copy.deepcopy(leaf)
            finally:
                copying_proxies.reset(token)

        return [converted(leaf) for leaf in self._leaves]
