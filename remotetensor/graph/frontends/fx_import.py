"""Turns the graphs that Dynamo captures into ours."""

import functools
import operator
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from remotetensor._torch.compiler import autocast_calls, grad_mode_calls, log_api_usage
from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.profiling import lines_of, modules_of
from remotetensor.dispatch.call_info import Function, instances_in, name_of, tensors_in
from remotetensor.graph.frontends.record_call import Outcome, record
from remotetensor.graph.ir import binding
from remotetensor.graph.ir.dag import Dag, Node
from remotetensor.graph.ir.effects import Effect
from remotetensor.graph.ir.values import TensorInfo, describe, substitute
from remotetensor.graph.passes.matching import is_tensor
from remotetensor.profiler.module_stack import Origin
from remotetensor.profiler.source_lines import telling_lines

# Torch 2.14 records these operators for the attributes.
_ATTRIBUTES = {torch.ops.aten.numpy_T: "T", torch.ops.aten.mT: "mT"}


def import_graph(module: fx.GraphModule) -> Dag:
    dag = Dag()
    values: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        example = node.meta.get("example_value")
        args, kwargs = substitute((node.args, node.kwargs), values.__getitem__, fx.Node)
        if node.op == "placeholder":
            values[node] = dag.add_input(describe(example), _short_name(node.name))
        elif node.op == "output":
            dag.set_outputs(args[0])
        elif node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(module)
            is_constant = isinstance(value, torch.Tensor)
            values[node] = dag.add_constant(describe(value), value) if is_constant else value
        elif _is_needless(node, values):
            values[node] = None
        else:
            function, args, kwargs = _as_dispatched(module, node, args, kwargs)
            operands = [operand.meta.get("example_value") for operand in node.all_input_nodes]
            dag.origin = Origin(telling_lines(lines_of(node)), paths=modules_of(node))
            values[node] = record(dag, function, args, kwargs, Outcome.of(example, operands))
            if _stops_a_gradient(values[node], operands):
                values[node].left_to_torch = "it stops a gradient"
                values[node].rebind()
            if any(map(_has_history, tensors_in(example))):
                dag.fallback_reason = "a gradient is needed"
            elif _changes_modes(function, values[node]):
                dag.fallback_reason = f"{name_of(function)} changes how torch runs later calls"
        if dag.fallback_reason:
            break
    return dag


def _short_name(name: str) -> str:
    for part in ("l_self_", "l_kwargs_", "l_args_0_", "modules_", "parameters_", "buffers_"):
        name = name.replace(part, "")
    return name.removeprefix("l_").strip("_")


def _is_needless(node: fx.Node, values: dict[fx.Node, Any]) -> bool:
    """Autocast is off whenever the executor runs, so turning it off again changes nothing."""
    enter, leave = autocast_calls()
    if node.target is enter:
        return node.args[2:3] == (False,)
    if node.target is leave:
        return all(values[entered] is None for entered in node.all_input_nodes)
    return node.target is log_api_usage


def _as_dispatched(module: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    on_tensor = bool(args) and is_tensor(args[0])
    if node.op == "call_module":
        return module.get_submodule(target), args, kwargs
    if node.op == "call_method":
        method = getattr(torch.Tensor, target, None) if on_tensor else None
        return method or _method_caller(target), args, kwargs
    if on_tensor and target in (operator.getitem, operator.setitem):
        return getattr(torch.Tensor, f"__{target.__name__}__"), args, kwargs
    if attribute := next((x for op, x in _ATTRIBUTES.items() if op is target), None):
        return getattr, (*args, attribute), kwargs

    name = getattr(target, "__name__", "")
    is_operator = getattr(operator, name, None) is target and target is not operator.getitem
    is_wrapper = isinstance(target, types.FunctionType) and getattr(F, name, None) is target
    if not (is_operator or is_wrapper):
        return target, args, kwargs
    if not any(map(is_tensor, instances_in((args, kwargs), Node))):
        return target, args, kwargs
    seen = binding.as_dispatched(target, args, kwargs)
    if seen and (is_operator or seen[0] is target):
        return seen
    return _unknown(target), args, kwargs


def _method_caller(name: str) -> Function:
    def call(receiver: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, name)(*args, **kwargs)

    call.__name__ = name
    return call


def _unknown(function: Function) -> Function:
    """A function that the passes assume the worst of."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def _stops_a_gradient(node: Node, operands: list[Any]) -> bool:
    """Passes would drop it, and a step in torch would then get the tensor that requires one."""
    is_detach = node.op == "detach" and torch.is_grad_enabled()
    return is_detach and any(x.requires_grad for x in tensors_in(operands))


def _has_history(tensor: torch.Tensor) -> bool:
    try:
        with disable_torch_function():
            return tensor.grad_fn is not None
    except RuntimeError:  # It is a view that was made under no_grad, and then written to.
        return False


def _changes_modes(function: Function, node: Node) -> bool:
    """A call that neither takes nor gives a value must be setting something."""
    if node.effect is not Effect.WRITES or function in grad_mode_calls():
        return False
    return not node.operands and not isinstance(node.info, TensorInfo | tuple)
