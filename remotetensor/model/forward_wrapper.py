"""Takes the place of one module's `forward`, unseen by inspection, copies and pickles."""

import functools
import inspect
import sys
import types
from typing import Any

from torch import nn

from remotetensor._torch.modules import TRANSFORMERS_PROCESSORS
from remotetensor.graph.state.variables import Transparent
from remotetensor.model.logits_processors import make_ids_remote, spare_sorting

_COMPILED_CALL = "get_compiled_call"
_METHODS_OF_GENERATE = {
    TRANSFORMERS_PROCESSORS: "_logits_processors",
    _COMPILED_CALL: "_compiled_call",
}


def _of_wrapped(name: str) -> Any:
    return property(lambda self: getattr(self.__wrapped__, name))


def _forward_of_class(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class ForwardWrapper(Transparent):
    """Its state is in slots, since `functools.wraps` copies a dictionary into the next wrapper."""

    __slots__ = ("module", "own", "wrapped")

    __name__, __self__, __code__ = map(_of_wrapped, ("__name__", "__self__", "__code__"))
    __defaults__, __kwdefaults__ = map(_of_wrapped, ("__defaults__", "__kwdefaults__"))
    __globals__, __func__ = map(_of_wrapped, ("__globals__", "__func__"))

    def __init__(self, module: nn.Module, own: Any) -> None:
        """`own` is a `forward` that the module has in place of its class's, or None."""
        self.module, self.own = module, own
        self.wrapped = functools.partial(_forward_of_class, module) if own is None else own
        for name in ("__qualname__", "__doc__", "__annotations__"):
            if hasattr(self.__wrapped__, name):
                setattr(self, name, getattr(self.__wrapped__, name))

    @staticmethod
    def of(module: nn.Module) -> Any:
        """A module's wrapper, even if another library has since wrapped that, or None."""
        wrapper = getattr(vars(module).get("__getstate__"), "__self__", None)
        return wrapper if isinstance(wrapper, ForwardWrapper) and wrapper.module is module else None

    @property
    def __wrapped__(self) -> Any:
        if self.own is not None:
            return self.own
        return types.MethodType(type(self.module).forward, self.module)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`inspect` and TorchScript find the source only of what is an instance of a method."""
        return types.MethodType if self.own is None else type(self)

    def __repr__(self) -> str:
        return f"<captured forward of {type(self.module).__name__}>"

    def __reduce__(self) -> Any:
        """As a bound method's: the module that is being unpickled has only its class's."""
        return getattr, (self.module, "forward")

    def attach(self) -> None:
        vars(self.module).update(forward=self, __getstate__=self._state_of_module)
        for name, own in _METHODS_OF_GENERATE.items():
            if hasattr(type(self.module), name):
                vars(self.module).setdefault(name, getattr(self, own))

    def detach(self) -> None:
        if self.of(self.module) is self:
            self._leave(vars(self.module))

    def is_bypassed(self) -> bool:
        """Whether the module's `forward` is now something that is not known to wrap this."""
        innermost: Any = inspect.unwrap(self.module.forward, stop=lambda x: id(x) == id(self))
        return innermost is not self

    def step_aside(self) -> None:
        """As `detach`, but `of` still finds it."""
        self._give_way(vars(self.module))

    def _logits_processors(self, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(type(self.module), TRANSFORMERS_PROCESSORS)
        make_ids_remote(processors := method(self.module, *args, **kwargs))
        spare_sorting(processors)
        return processors

    def _compiled_call(self, compile_config: Any = None) -> Any:
        """On a GPU, `generate` would otherwise give a static cache's steps to Inductor unasked."""
        if compile_config is None:
            return self.module.__call__
        return getattr(type(self.module), _COMPILED_CALL)(self.module, compile_config)

    def _state_of_module(self) -> Any:
        """A pickle opens without remotetensor, and a shallow copy must not call the original."""
        state = type(self.module).__getstate__(self.module)
        is_deep_copy = sys._getframe(1).f_code.co_name in ("deepcopy", "__deepcopy__")
        if isinstance(state, dict) and not is_deep_copy:
            state = dict(state)
            self._leave(state)
        return state

    def _leave(self, attributes: dict[str, Any]) -> None:
        attributes.pop("__getstate__", None)
        for name in _METHODS_OF_GENERATE:
            if getattr(attributes.get(name), "__self__", None) is self:
                del attributes[name]
        self._give_way(attributes)

    def _give_way(self, attributes: dict[str, Any]) -> None:
        if attributes.get("forward") is self and self.own is None:
            del attributes["forward"]
        for name in [name for name, value in attributes.items() if value is self]:
            attributes[name] = self.__wrapped__
