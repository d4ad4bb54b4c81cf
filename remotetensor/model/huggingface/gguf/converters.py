"""transformers' newer GGUF path, whose converters run on deferred tensors as they are."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def converted(tensors: Mapping[str, Tensor], architecture: str, skeleton: Any) -> dict[str, Tensor]:
    """By the model's names."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
    from transformers.integrations.gguf.utils import get_gguf_conversion_mapping

    mapping = get_gguf_conversion_mapping(architecture, skeleton.config)
    renamings = [x for x in mapping if isinstance(x, WeightRenaming)]
    converters = [x for x in mapping if isinstance(x, WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    model = skeleton.base_model_prefix, skeleton.state_dict()
    found: dict[str, Any] = {}
    pending: dict[str, Any] = {}
    for name, tensor in tensors.items():
        new, pattern = rename_source_key(name, renamings, converters, *model)
        if pattern is None:
            found[new] = tensor
        else:
            converter = pending.setdefault(new, copy.deepcopy(by_pattern[pattern]))
            converter.add_tensor(new, name, pattern, tensor.detach)
    for name, converter in pending.items():
        found |= converter.convert(name, model=skeleton, config=skeleton.config)
    return found
