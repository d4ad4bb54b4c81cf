"""Every private name of torch's that we use. The native module reads most of them from here."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils import _device, _python_dispatch, _pytree

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"remotetensor needs torch 2.11 or later, but this is {torch.__version__}")

exchange_api = torch.Tensor.__dlpack_c_exchange_api__
extension_path = torch._C.__file__
nn_builtins: Any = torch._C._nn

disable_torch_function = torch._C.DisableTorchFunctionSubclass
dispatch_off = disable_torch_function
enable_torch_function = torch._C._EnableTorchFunction
dispatch_enabled = torch._C._is_torch_function_enabled
function_mode_enabled = torch._C._is_torch_function_mode_enabled
function_mode_count = torch._C._len_torch_function_stack
increment_versions = torch._C._increment_version

# Torch's own is Python, whose exit Ctrl-C can skip. This one also restores the gradient mode.
inference_mode = torch._C._InferenceMode
autocast_off = torch._C._DisableAutocast
modes_off = _python_dispatch._disable_current_modes
to_copy = torch.ops.aten._to_copy.default
custom_backend_name = torch._C._get_privateuse1_backend_name
register_device_module = torch._register_device_module

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

autocast_enabled = torch._C._is_any_autocast_enabled
functorch_active = torch._C._are_functorch_transforms_active
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
jit_tracing = torch._C._is_tracing
dispatch_mode_count = torch._C._len_torch_dispatch_stack
pre_dispatch_active = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch
)
dispatch_keys_symbol = "_ZN3c104impl26raw_local_dispatch_key_setE"
forward_gradients_enabled = torch._C._is_fwd_grad_enabled  # Not in a custom Function's forward.
forward_ad_state = vars(torch.autograd.forward_ad)
forward_ad_level_name = sys.intern("_current_level")

# The attribute by which an instance of a tensor subclass counts as an nn.Parameter.
PARAMETER_FLAG = "_is_param"

# The method that every call of a module passes through.
MODULE_CALL = "_call_impl"

# The method by which a transformers model sets a module's weights and buffers.
TRANSFORMERS_INITIALIZER = "_init_weights"

# They take a device, and make no tensor.
DEVICE_PARSERS = (torch.device, nn_builtins._parse_to)

# What Dynamo puts in a graph for autocast, for the gradient modes, and for calling a module.
AUTOCAST_CALLS = (torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast)
GRAD_MODE_CALLS = (
    torch._C._set_grad_enabled,
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
)
log_api_usage = torch._C._log_api_usage_once

# What nn.TransformerEncoder's source calls, under the names that it uses.
_detect_is_causal_mask = torch.nn.modules.transformer._detect_is_causal_mask
_get_seq_len = torch.nn.modules.transformer._get_seq_len

make_subclass = torch.Tensor._make_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
operators_unhandled = torch._C._DisableTorchDispatch

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


def saved_tensors_are_hooked() -> bool:
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(True) is not None


def views_tracked() -> contextlib.AbstractContextManager[Any]:
    """Inside `__torch_dispatch__`, makes a view share its base's version counter, as outside."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it only stands for other tensors, as a fake, batched or quantized one does."""
    keys = torch._C._dispatch_keys(tensor)
    return (
        keys.has(torch._C.DispatchKey.Python)
        or not torch._C._has_storage(tensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def copy_lazy_signs(target: torch.Tensor, source: torch.Tensor) -> None:
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def has_accumulation_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> bool:
    return hook in (tensor._post_accumulate_grad_hooks or {}).values()


def is_watched() -> bool:
    """Whether a tracer, a function transform or a dispatch mode sees the operators that run."""
    return bool(dispatch_mode_count() or functorch_active() or jit_tracing())


@contextlib.contextmanager
def jit_tracing_off() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def checkpoint_is_asking() -> bool:
    """In a mode's `__torch_function__`: whether checkpointing is checking a recomputed tensor."""
    return sys._getframe(2).f_code.co_name == "_default_meta_extractor"


def default_device_for(function: Callable[..., Any]) -> torch.device | None:
    """The device that `torch.set_default_device` or `with torch.device(...)` gives a factory."""
    device: torch.device | None = _device.CURRENT_DEVICE
    return device if device and function in _device._device_constructors() else None


def is_shared_between_processes(storage: torch.UntypedStorage) -> bool:
    """Unlike `is_shared`, false for a private mapping of a file, such as a loaded checkpoint."""
    if not storage.is_shared():
        return False
    try:
        return storage.filename is not None or storage._get_shared_fd() >= 0  # type: ignore[attr-defined]
    except RuntimeError:  # The file_system sharing strategy has no descriptors.
        return True


def make_wrapper(
    subclass: type[_Tensor],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> _Tensor:
    """A tensor without memory."""
    last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    nbytes = (offset + last + 1) * dtype.itemsize
    is_real = isinstance(nbytes, int)  # Only a compiler's stand-in has a symbolic size.
    tensor: _Tensor = torch.Tensor._make_wrapper_subclass(
        subclass,
        shape,
        strides,
        offset,
        dtype=dtype,
        device=device,
        storage_size=0 if is_real else None,
    )
    # Its storage claims to be on the device, at the address 0, and TorchScript's writer reads that.
    # Resizing asks the storage's allocator, which is the meta device's, and torch refuses those.
    if is_real:
        with torch._C.DisableTorchFunction():
            tensor.untyped_storage().resize_(nbytes)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # Or `to_dlpack` would export a null address.
    return tensor


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """As torch.utils.swap_tensors, which refuses if a view or an autograd graph holds either one.

    Such holders keep the old contents. No operator on the two may be running.
    """
    torch._C._swap_tensor_impl(first, second)
    for name in ("__class__", "__dict__"):
        firsts, seconds = getattr(first, name), getattr(second, name)
        object.__setattr__(first, name, seconds)
        object.__setattr__(second, name, firsts)
    with disable_torch_function():
        if first.requires_grad and first.is_leaf:  # Assigning registers them with the new contents.
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if hooks := getattr(first, name):
                    object.__setattr__(first, name, hooks)


def set_requires_grad(tensor: torch.Tensor, requires_grad: bool) -> None:
    """Past a subclass's own `__setattr__`."""
    with disable_torch_function():
        object.__setattr__(tensor, "requires_grad", requires_grad)


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors are on it, those that only C++ holds included."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def is_held_natively(tensor: torch.Tensor) -> bool:
    """As by its views, an autograd graph or a DLPack capsule."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


@functools.cache
def refuse_as_data(subclass: type) -> object:
    """Makes `tensor.data = wrapper` raise. Torch would take the null pointer, and later crash.

    Only Python subclasses and modes have this dispatch key, so other tensors never come here.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(tensor: torch.Tensor, data: torch.Tensor) -> bool:
        if isinstance(data, subclass) and not isinstance(tensor, subclass):
            return False
        with disable_torch_function():
            return bool(operator.decompose(tensor, data))

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, untraced(is_compatible), "PythonTLSSnapshot")
    return library  # The registration lasts as long as this does.


@functools.cache
def schema_arguments(operator: Any) -> dict[str, bool]:
    """The names of an operator's parameters, in order, and whether it writes to each."""
    arguments = operator._schema.arguments
    return {x.name: bool(x.alias_info and x.alias_info.is_write) for x in arguments}


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A module's parameters and buffers, without its children's and with duplicates."""
    slots = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in slots.items() if tensor is not None}


def put_own_tensor(module: torch.nn.Module, name: str, tensor: Any) -> None:
    """As `setattr` on one of `own_tensors`, without its checks and its hooks."""
    (module._parameters if name in module._parameters else module._buffers)[name] = tensor


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def state_dict_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._state_dict_hooks


def load_state_dict_hooks(module: torch.nn.Module) -> dict[int, Any]:
    """Those that run before loading, each in a wrapper that has it as `hook`."""
    return module._load_state_dict_pre_hooks


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def module_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """A module's parameters, buffers and children, and then its forward hooks."""
    hooks = (module._forward_pre_hooks, module._forward_hooks)
    return [module._parameters, module._buffers, module._modules, *hooks]


# The rest is for Dynamo, AOTAutograd and fake tensors.


def size_and_example(size: int | torch.SymInt) -> tuple[Any, int]:
    """A size as an int or an expression, and a value that it has had. Adds no guard."""
    if isinstance(size, int):
        return size, size
    expression, hint = size.node.expr, size.node.hint
    example = 2 if hint is None else hint
    return (int(expression) if expression.is_number else expression), example


def is_buffer_input(placeholder: Any) -> bool:
    """Whether Dynamo took an input of its graph from a module's buffers."""
    return "_buffers_" in placeholder.name


def drop_guards_on_parts(placeholders: Sequence[Any], wrappers: Sequence[int]) -> None:
    """Keeps Dynamo from flattening these inputs of the graph being compiled in every call."""
    from torch._dynamo.source import AttrSource, SubclassAttrListSource

    context = torch._guards.TracingContext.try_get()
    if context is None or not wrappers:
        return
    sources = [node._dynamo_source for node in placeholders]
    parts: set[Any] = {AttrSource(sources[index], "packed") for index in wrappers} - set(sources)
    parts |= {SubclassAttrListSource(sources[index]) for index in wrappers}
    guards = context.guards_context.dynamo_guards
    flattened = {(sources[index], "TENSOR_SUBCLASS_METADATA_MATCH") for index in wrappers}
    guards.inner = type(guards.inner)(
        guard
        for guard in guards.inner
        if guard.originating_source not in parts
        and (guard.originating_source, guard.create_fn_name()) not in flattened
    )


def fake_mode_active() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def new_fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def errors_without_values() -> tuple[type[Exception], ...]:
    """What a call on fake tensors raises if it cannot do without their values."""
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return (
        GuardOnDataDependentSymNode,
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.UnsupportedOperatorException,
    )


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, as torch.export does. Libraries then avoid
    branching on values."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def is_being_compiled() -> bool:
    """In torch 2.11, `is_compiling` is false in the code that Dynamo itself runs."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def is_being_exported() -> bool:
    """torch.export takes weights apart before it sets its flag, and again to decompose."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return torch.compiler.is_exporting() or any(x.startswith("torch.export.") for x in callers)


def admit_to_compiled_graphs(subclass: type) -> None:
    """Lets AOTAutograd's graphs take a subclass that has no `__torch_dispatch__`.

    A graph's first run is checked under a dispatch mode that raises for every type not in a list.
    """
    from torch._functorch._aot_autograd import runtime_wrappers

    names = vars(runtime_wrappers)
    if "HANDLED_TYPES" in names and subclass not in names["HANDLED_TYPES"]:
        names["HANDLED_TYPES"] += (subclass,)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from compiling a function's frames, and those that it calls.

    Unlike torch.compiler.disable it does not import Dynamo, and still lets it inline the function.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For Python code that the native module calls, perhaps in the middle of a graph break."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return function(*args, **kwargs)

    hide_from_dynamo(call)
    return call
