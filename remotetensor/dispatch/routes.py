"""Which torch function names which operation. The routing itself is in csrc/bindings."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.compiler import untraced
from remotetensor._torch.optimizers import admit_to_foreach
from remotetensor.backend import empty_cache, make_room, native, notice_stream, reset_peak_memory
from remotetensor.core.tensor import RemoteTensor
from remotetensor.dispatch import autograd, imitations, optimizers
from remotetensor.dispatch.call_info import NAMESPACES, CallInfo, Function, name_of
from remotetensor.dispatch.fallback import discrete, mapped, resizing, special_calls
from remotetensor.dispatch.overrides import handle, redispatching

# Functions of an operation's name that mean something else.
_NAMESAKES = (
    torch.linalg.norm,
    torch.embedding,
    torch.embedding_bag,
    torch.dropout,
    torch.dropout_,
    torch.special.round,
    Tensor.where,
)

_ALIASES = {
    "abs": "absolute",
    "acos": "arccos",
    "acosh": "arccosh",
    "asin": "arcsin",
    "asinh": "arcsinh",
    "atan": "arctan",
    "atan2": "arctan2",
    "atanh": "arctanh",
    "bitwise_and": "__and__ __iand__ __rand__",
    "bitwise_left_shift": "__lshift__ __ilshift__ __rlshift__",
    "bitwise_not": "__invert__",
    "bitwise_or": "__or__ __ior__ __ror__",
    "bitwise_right_shift": "__rshift__ __irshift__ __rrshift__",
    "bitwise_xor": "__xor__ __ixor__ __rxor__",
    "cat": "concat concatenate",
    "clamp": "clip",
    "div": "divide true_divide __truediv__ __itruediv__",
    "floor_divide": "__floordiv__ __ifloordiv__ __rfloordiv__",
    "ge": "greater_equal __ge__",
    "grouped_mm": "_grouped_mm",
    "gt": "greater __gt__",
    "le": "less_equal __le__",
    "lgamma": "gammaln",
    "lt": "less __lt__",
    "eq": "__eq__",
    "ne": "not_equal __ne__",
    "add": "__add__ __iadd__",
    "sub": "subtract __sub__ __isub__",
    "mul": "multiply __mul__ __imul__",
    "matmul": "__matmul__ __rmatmul__",
    "neg": "negative",
    "outer": "ger",
    "pow": "__pow__ __ipow__ __rpow__",
    "rdiv": "__rdiv__",
    "remainder": "__mod__ __imod__ __rmod__",
    "rsub": "__rsub__",
    "sigmoid": "expit",
    "trunc": "fix",
}

_REPORTED_AS = {"rsub": "sub", "rdiv": "div", "vector_norm": "norm", "linalg_norm": "norm"}

# These often return their input, and then are not worth a line in a profile.
_CONVERSIONS = """
    to type type_as contiguous float double half bfloat16 long int short char byte bool dropout
    dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout resolve_conj resolve_neg
    positive feature_dropout conj_physical to_dense sum_to_size
"""

# Metadata and views so frequent that they get a faster way in than `__torch_function__`.
_SHORTCUTS = """
    shape dtype device ndim requires_grad layout is_cuda is_cpu is_meta is_nested is_sparse is_leaf
    size dim numel stride is_contiguous is_floating_point data_ptr
    view reshape flatten permute transpose t squeeze unsqueeze expand narrow select chunk unbind
    detach T mT data grad
"""

# Likewise for native methods. Without keywords, their signatures admit only what torch's do.
_NATIVE_SHORTCUTS = """
    add sub mul div add_ sub_ mul_ div_ pow neg abs exp sqrt rsqrt tanh sigmoid relu relu_ matmul mm
    bmm sum mean softmax masked_fill contiguous clone float copy_ zero_
"""

# Their results need no gradient, whatever their operands need.
_NOT_DIFFERENTIABLE = """
    eq ne lt le gt ge __eq__ isclose equal argmin argmax all any long int short char byte bool
    argsort isin multinomial
    empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full
"""

_OTHER_VIEWS_AND_METADATA = """
    view_as reshape_as expand_as unflatten unfold split split_with_sizes tensor_split hsplit vsplit
    dsplit movedim moveaxis swapaxes swapdims diagonal as_strided ravel adjoint broadcast_to
    broadcast_tensors atleast_1d atleast_2d atleast_3d view_as_real view_as_complex conj real imag
    unsafe_chunk unsafe_split unsafe_split_with_sizes meshgrid swapaxes_ swapdims_
    set_ detach_ squeeze_ unsqueeze_ transpose_ t_ as_strided_ requires_grad_ retain_grad
    register_hook register_post_accumulate_grad_hook
    ndimension nelement element_size storage_offset untyped_storage storage get_device dim_order
    is_complex is_conj is_neg is_inference is_signed is_pinned is_shared is_set_to is_same_size
    is_distributed _is_view dense_dim sparse_dim storage_type const_data_ptr
    is_nonzero result_type item tolist numpy __array__ __array_wrap__ __dlpack__ __dlpack_device__
    __len__ __bool__ __int__ __float__ __complex__ __index__ __dir__ __iter__
"""


def _functions_named(name: str) -> Iterator[Function]:
    for namespace in NAMESPACES:
        # Not getattr, which would find a module's own `__eq__`.
        function = getattr(Tensor, name, None) if namespace is Tensor else vars(namespace).get(name)
        if callable(function):
            yield function


def _functions_for_op(name: str) -> Iterator[Function]:
    return (function for function in _functions_named(name) if function not in _NAMESAKES)


def _route_operation(op: str) -> None:
    reported = _REPORTED_AS.get(op, op.rstrip("_"))
    pair = getattr(torch.return_types, op, None)
    for name in [op, *_ALIASES.get(op, "").split()]:
        reflected = name.startswith("__r") and name.strip("_") not in ("rshift", op)
        for function in _functions_for_op(name):
            in_place = CallInfo[Tensor](function, (), None).is_in_place
            native.route_to_op(function, op, reported, in_place, reflected, pair)
        for function in _functions_for_op(f"{name}_"):
            native.route_to_op(function, op, reported, True, False, None)


def _set_reported(names: str, reported: native.Reported) -> None:
    for name in names.split():
        for function in _functions_named(name):
            native.set_reported(function, name_of(function), reported)


def _on_call(hook: Function) -> Function:
    return untraced(lambda func, args, kwargs, *more: hook(CallInfo(func, args, kwargs), *more))


def _on_new_stream(device: str) -> bool:
    """The first call on a GPU gets here, so torch stays as it is for a program that uses none."""
    admit_to_foreach(RemoteTensor)
    return notice_stream(device)


def install() -> None:
    """Fills the native module's routing table. Torch only gains a hook for its optimizers."""
    native.set_hooks(
        untraced(name_of),
        untraced(special_calls.with_foreign_operands),
        _on_call(resizing.with_outputs),
        _on_call(mapped.run_off_host),
        untraced(mapped.keep_on_device),
        _on_call(discrete.upload_operands),
        _on_call(discrete.retry),
    )
    native.set_stream_hook(untraced(_on_new_stream))
    native.set_out_of_memory_hook(untraced(make_room))
    for op in native.operations():
        _route_operation(op)
    native.route_to_op(torch.linalg.norm, "linalg_norm", "norm", False, False, None)
    native.route_to_op(F.cross_entropy, "cross_entropy", "cross_entropy", False, False, None)
    native.route_to_op(Tensor.where, "where", "where", False, True, None)

    _set_reported(_CONVERSIONS, native.Reported.UNLESS_UNCHANGED)
    _set_reported(_SHORTCUTS + _OTHER_VIEWS_AND_METADATA, native.Reported.NEVER)
    _set_reported("__getitem__", native.Reported.UNLESS_VIEW)
    native.install_shortcuts((_SHORTCUTS + _NATIVE_SHORTCUTS).split())
    for name in _NOT_DIFFERENTIABLE.split():
        for function in _functions_named(name):
            native.set_not_differentiable(function, name_of(function))

    handle(F.multi_head_attention_forward, redispatching(F.multi_head_attention_forward))
    handle(Tensor.backward, redispatching(Tensor.backward))  # It calls the next.
    backward, grad = (
        special_calls.timed_as_backward(redispatching(function))
        for function in (torch.autograd.backward, torch.autograd.grad)
    )
    handle(torch.autograd.backward, backward)
    handle(torch.autograd.grad, special_calls.giving_remote_gradients(grad))
    handle(Tensor.cpu, special_calls.to_host)
    handle(Tensor.requires_grad_, special_calls.before_requires_grad)
    handle(Tensor.addbmm_, resizing.before_addbmm)
    aten = torch.ops.aten
    for function in (Tensor.resize_, aten.resize_, aten.resize_.default):
        handle(function, resizing.before_resize)
    for function in (Tensor.resize_as_, torch.resize_as_, aten.resize_as_, aten.resize_as_.default):
        handle(function, resizing.before_resize_as)
    handle(torch.fused_moving_avg_obs_fake_quant, resizing.before_observing)

    for op, formula in autograd.FORMULAS.items():
        for function in _functions_for_op(op):
            native.set_gradient(function, op, untraced(formula))

    optimizers.install()
    imitations.withdraw_those_that_differ()
    empty_cache()  # The user's statistics start from nothing.
    reset_peak_memory()
