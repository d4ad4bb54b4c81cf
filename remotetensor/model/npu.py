"""Estimates a model's time in the form that an NPU runs: a compiled, fused float16 graph."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from remotetensor._torch.operators import Placeholders, observing
from remotetensor._torch.tensors import tree_map_only
from remotetensor.backend.npu.compiler.ir import Recording
from remotetensor.backend.npu.compiler.recorder import Recorder
from remotetensor.core.tensor import RemoteTensor
from remotetensor.model import parameters
from remotetensor.model.accelerate import restore
from remotetensor.profiler.npu import Estimate
from remotetensor.weights.base import WrappedWeight
from remotetensor.weights.quantized.formats import check_format

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # By version, and by kind of model.


def estimate(
    model: nn.Module, /, *args: Any, weights: str | None = None, **kwargs: Any
) -> Estimate:
    """The simulated time of `model(*args, **kwargs)`, compiled for the NPU that is configured.

    `weights` is "int8" or "int4" for a quantized graph. A model on the meta device is estimated
    from its shapes, so it may be of any size. Neither the model nor the arguments are changed.

    Weights are the tensors that the model holds: a global one counts as an input. A model on the
    meta device that branches on its results raises ValueError.
    """
    return estimate_call(model, args, kwargs, weights)


def estimate_call(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], weights: str | None
) -> Estimate:
    """For arguments of any name."""
    _check(model, weights)
    with _deployed(model) as deployed:
        return Estimate(deployed.record(*deployed.copy_of((tuple(args), dict(kwargs)))), weights)


def estimate_token(
    model: nn.Module, context: int = 128, *, batch: int = 1, weights: str | None = None
) -> Estimate:
    """As `estimate`, for one token of a transformers decoder whose cache holds `context`."""
    _check(model, weights)
    for name, count in ("context", context), ("batch", batch):
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} must be a whole number above 0, not {count!r}")
    if not (cache := cache_argument(model)):
        raise TypeError(
            f"{type(model).__name__} is not a decoder that generates text from input_ids: "
            "pass one step's arguments to `estimate`"
        )
    with _deployed(model) as deployed:
        tokens = torch.zeros(batch, context, dtype=torch.long)
        prefill = deployed.call((), {"input_ids": tokens, "use_cache": True, "return_dict": True})
        state = next((prefill[name] for name in _CACHE_NAMES if name in prefill), None)
        if state is None:
            raise ValueError(f"{type(model).__name__} returned no cache, so it cannot decode")
        step = {"input_ids": tokens[:, :1].clone(), "use_cache": True, cache: state}
        return Estimate(deployed.record((), step), weights)


def cache_argument(model: Any) -> str | None:
    """The name under which a decoder of transformers takes its cache."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    if not generates or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return None
    accepted = inspect.signature(type(model).forward).parameters
    return next((name for name in _CACHE_NAMES if name in accepted), None)


def _check(model: nn.Module, weights: str | None) -> None:
    parameters.require_module(model)
    if weights is not None:
        check_format(weights)


@contextlib.contextmanager
def _deployed(model: nn.Module) -> Iterator["_Deployed"]:
    # Inference mode would hide the steps of composite operators.
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        try:
            deployed = _Deployed(model)
            with (
                observing(Placeholders.run) if deployed.lacks_weights else contextlib.nullcontext()
            ):
                yield deployed
        except Exception as error:
            if Placeholders.lacked_values(error):
                raise ValueError(
                    f"{type(model).__name__} reads the values that it computes ({error}), so its "
                    "shapes alone give no estimate: load its weights"
                ) from error
            raise


class _Deployed:
    """A plain copy of a model, for inference. It shares the parameters that are on the host."""

    def __init__(self, model: nn.Module) -> None:
        self._placeholders: Placeholders | None = None
        self._formats = {
            slot.name: getattr(slot.tensor, "format", None) for slot in parameters.slots(model)
        }
        held = [x for _, x in parameters.named_tensors(model)]
        held += [x for _, _, x in parameters.attribute_tensors(model)]
        copies = {id(x): _copy(x) for x in held if not isinstance(x, WrappedWeight)}
        self._model = restore(copy.deepcopy(model, copies)).eval()
        self._stand_ins = {
            name: self._with_placeholder(tensor)
            for name, tensor in parameters.named_tensors(self._model)
            if tensor.is_meta
        }

    @property
    def lacks_weights(self) -> bool:
        return bool(self._stand_ins)

    def copy_of(self, arguments: Any) -> Any:
        arguments = copy.deepcopy(tree_map_only(Tensor, _on_host, arguments))
        return tree_map_only(Tensor, self._with_placeholder, arguments)

    def call(self, args: Any, kwargs: Any) -> Any:
        if self.lacks_weights:
            return torch.func.functional_call(self._model, self._stand_ins, args, kwargs)
        return self._model(*args, **kwargs)

    def record(self, args: Any, kwargs: Any) -> Recording:
        if any(is_lazy(tensor) for _, tensor in parameters.named_tensors(self._model)):
            self.call(*self.copy_of((args, kwargs)))  # A first call makes their weights.
        recorder = Recorder()
        for *_, tensor in parameters.attribute_tensors(self._model):
            recorder.add_constant(tensor, None)
        for name, tensor in parameters.named_tensors(self._model):
            if not is_lazy(tensor):
                recorder.add_constant(tensor, self._formats.get(name))

        def leave(*_: object) -> None:
            recorder.modules.pop()

        for name, module in self._model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                label = name or type(module).__name__
                module.register_forward_pre_hook(lambda *_, x=label: recorder.modules.append(x))
                module.register_forward_hook(leave, always_call=True)
        return recorder.record(lambda: self.call(args, kwargs))

    def _with_placeholder(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        self._placeholders = self._placeholders or Placeholders()
        return self._placeholders.like(tensor)


def _copy(tensor: Tensor) -> Tensor:
    if is_lazy(tensor):
        kind: Any = (
            UninitializedParameter if isinstance(tensor, nn.Parameter) else UninitializedBuffer
        )
        return kind(False, "cpu", tensor.dtype)  # type: ignore[no-any-return]
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(_on_host(tensor), requires_grad=False)
    return _on_host(tensor).clone()  # A call may write to it.


def _on_host(tensor: Tensor) -> Tensor:
    plain = tensor.to_torch() if isinstance(tensor, RemoteTensor) else tensor
    return plain.detach() if plain.is_meta else plain.detach().cpu()
