"""CallInfo says what a call writes and aliases, which is checked against what torch does."""

import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt
from remotetensor.dispatch.call_info import CallInfo

aten = torch.ops.aten


def r(*shape):
    return torch.rand(shape) + 2


def call(function, *args, **kwargs):
    return CallInfo(function, args, kwargs)


def observer():
    on, state = torch.ones(1, dtype=torch.int64), [r(1), r(1) + 5, r(1), torch.ones(1).int()]
    return call(torch.fused_moving_avg_obs_fake_quant, r(3), on, on.clone(), *state, 0.1, 0, 255, 0)


INDEX = torch.tensor([0, 1])
CALLS = {
    "pure": lambda: call(torch.add, r(2), r(2)),
    "in place": lambda: call(torch.Tensor.add_, r(2), r(2)),
    "augmented": lambda: call(torch.Tensor.__imul__, r(2), r(2)),
    "assignment": lambda: call(torch.Tensor.__setitem__, r(2), (INDEX,), r(2)),
    "out": lambda: call(torch.max, r(2, 2), 0, out=(r(2), INDEX + 5)),
    "flag": lambda: call(F.hardtanh, r(2), inplace=True),
    "by keyword": lambda: call(torch.nn.init.uniform_, tensor=r(2)),
    "list": lambda: call(torch._foreach_add_, [r(2), r(2)], [r(2), r(2)]),
    "operator": lambda: call(aten.add_.Tensor, r(2), r(2)),
    "operator's out": lambda: call(aten.add.out, r(2), r(2), out=r(2)),
    "packet": lambda: call(aten.mul_, r(2), r(2)),
    "batch norm": lambda: call(F.batch_norm, r(4, 2), r(2), r(2), r(2), r(2)),
    "batch norm, training": lambda: call(F.batch_norm, r(4, 2), r(2), r(2), r(2), training=True),
    "builtin batch norm": lambda: call(
        torch.batch_norm, r(4, 2), r(2), r(2), r(2), r(2), True, 0.1, 1e-5, False
    ),
    "batch norm's operator": lambda: call(
        aten.native_batch_norm.default, r(4, 2), None, None, r(2), r(2), True, 0.1, 1e-5
    ),
    "statistics": lambda: call(torch.batch_norm_update_stats, r(4, 2), r(2), r(2), 0.1),
    "instance norm": lambda: call(F.instance_norm, r(1, 2, 3), r(2), r(2)),
    "instance norm, fixed": lambda: call(
        F.instance_norm, r(1, 2, 3), r(2), r(2), None, None, False
    ),
    "embedding": lambda: call(F.embedding, INDEX, r(2, 2)),
    "max_norm": lambda: call(F.embedding, INDEX, r(2, 2), max_norm=1.0),
    "bag's max_norm": lambda: call(F.embedding_bag, INDEX[None], r(2, 2), None, 1.0),
    "observer": observer,
}


@pytest.mark.parametrize("name", CALLS)
def test_written_is_what_torch_changes(name):
    torch.manual_seed(0)
    info = CALLS[name]()
    before = [x.clone() for x in info.operands]
    info.run()
    changed = [x for x, old in zip(info.operands, before, strict=True) if not x.equal(old)]
    assert set(map(id, info.written)) == set(map(id, changed))


def test_a_function_that_is_not_torchs_may_write_anything():
    x = r(2)
    assert call(lambda x: x, x).may_write == [x]
    assert call(torch.neg, x).may_write == []


def test_operands_are_found_wherever_they_are_nested():
    a, b, c = r(1), r(1), r(1)
    assert call(print, [(a, 1)], b, options={"c": c}).operands == [a, b, c]


def test_a_slices_bound_is_a_number_to_torch_and_an_operand_in_a_graph():
    assert call(print, slice(torch.tensor(1))).operands == []
    assert CallInfo(print, [slice("node")], None, str).operands == ["node"]


def test_views_are_told_from_fresh_results():
    x = r(2, 2)
    assert call(aten.t.default, x).viewed is x
    assert call(aten.clone.default, x).viewed is None
    copy = x.clone()
    assert call(torch.atleast_1d, x).fresh((x[0], copy, 3)) == [copy]


def test_its_devices_are_those_besides_the_host_in_order():
    far, weight = rt.ones(1, device="npu:1"), rt.quantize(r(2, 2), "int8", "npu")
    assert call(torch.add, r(1), rt.ones(1)).devices == []
    assert [x.name for x in call(print, r(1), far, [weight, far]).devices] == ["npu:1", "npu:0"]
