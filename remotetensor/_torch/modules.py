"""The insides of nn.Module, and of the libraries that build on it."""

from typing import Any

import torch

from remotetensor._torch.lookup import MODELS, needed_for, private

MODULE_CALL = "_call_impl"
"""The method that every call of a module passes through."""

TRANSFORMERS_INITIALIZER = "_init_weights"
"""The method by which a transformers model sets a module's weights and buffers."""

TRANSFORMERS_PROCESSORS = "_get_logits_processor"
"""The method by which `generate` lists its logits processors."""

TRANSFORMERS_DTYPE_PLAN = "_get_dtype_plan"
"""The method that gives, by pattern, the weights that loading keeps in another dtype."""

TRANSFORMERS_CONVERSIONS = "_weight_conversions"
"""The attribute with the conversions that `save_pretrained` undoes. None stands for the usual."""

TRANSFORMERS_IGNORED_KEYS = "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"
"""The attributes with the patterns of keys that loading does not report."""

# What nn.TransformerEncoder's source calls, under the names that it uses.
_SCRIPTING = "Scripting an accelerated nn.TransformerEncoder"
_detect_is_causal_mask = private("torch.nn.modules.transformer._detect_is_causal_mask", _SCRIPTING)
_get_seq_len = private("torch.nn.modules.transformer._get_seq_len", _SCRIPTING)


@needed_for(MODELS)
def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A module's parameters and buffers, without its children's and with duplicates."""
    slots = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in slots.items() if tensor is not None}


@needed_for(MODELS)
def put_own_tensor(module: torch.nn.Module, name: str, tensor: Any) -> None:
    """As `setattr` on one of `own_tensors`, without its checks and its hooks."""
    (module._parameters if name in module._parameters else module._buffers)[name] = tensor


def parameter_at(module: Any, path: list[str], name: str) -> torch.Tensor | None:
    """As `get_parameter`, in a tenth of the time. None if there is none."""
    try:
        for step in path:
            module = module._modules[step]
        return module._parameters[name]  # type: ignore[no-any-return]
    except (AttributeError, KeyError):
        return None


@needed_for(MODELS)
def is_persistent(module: torch.nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


@needed_for(MODELS)
def state_dict_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._state_dict_hooks


@needed_for(MODELS)
def load_state_dict_hooks(module: torch.nn.Module) -> dict[int, Any]:
    """Those that run before loading, each in a wrapper that has it as `hook`."""
    return module._load_state_dict_pre_hooks


@needed_for("Accelerating nn.TransformerEncoder")
def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@needed_for("Calibration")
def forward_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


@needed_for("Calibration")
def global_hooks() -> list[dict[int, Any]]:
    """Those of all modules that a forward pass may call."""
    home = torch.nn.modules.module
    return [
        *(home._global_forward_pre_hooks, home._global_forward_hooks),
        *(home._global_buffer_registration_hooks, home._global_parameter_registration_hooks),
        home._global_module_registration_hooks,
    ]


TABLES_FOR_SAVING = {
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
}
"""The attributes of a module that its calls seldom read."""

_OPTIONS_OF_HOOKS = (
    *("_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    "_forward_pre_hooks_with_kwargs",
)


def idle_tables(module: torch.nn.Module, with_gradients: bool) -> list[Any]:
    """A module's empty tables that cannot alone change a call."""
    own = vars(module)
    has_hooks = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    names = [] if has_hooks else list(_OPTIONS_OF_HOOKS)
    names += () if with_gradients else ("_backward_hooks", "_backward_pre_hooks")
    return [own[name] for name in names if name in own and not own[name]]
