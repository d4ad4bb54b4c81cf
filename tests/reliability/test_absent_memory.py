"""A quantized or offloaded weight has no floats in memory. Reaching for them must not crash."""

import io

import pytest
import torch
from common import assert_equal
from torch.utils.dlpack import to_dlpack
from weights.quantized.support import network

import remotetensor as rt

REACHES = {
    "to_dlpack": to_dlpack,
    "set_": lambda w: torch.empty(0).set_(w.untyped_storage()).sum(),
    "set_ with a shape": lambda w: torch.empty(0).set_(w.untyped_storage(), 0, w.shape).sum(),
    "set_ of a RemoteTensor": lambda w: rt.empty(0).set_(w.untyped_storage()).sum(),
    "set_ to the typed storage": lambda w: torch.empty(0).set_(w.storage()).sum(),
    "address": lambda w: w.untyped_storage().data_ptr(),
    "read a byte": lambda w: w.untyped_storage()[0],
    "read a slice": lambda w: w.untyped_storage()[4:8].tolist(),
    "write a byte": lambda w: w.untyped_storage().__setitem__(0, 1),
    "clone": lambda w: w.untyped_storage().clone(),
    "copy from": lambda w: torch.UntypedStorage(w.untyped_storage().nbytes()).copy_(
        w.untyped_storage()
    ),
    "copy into": lambda w: (s := w.untyped_storage()).copy_(torch.UntypedStorage(s.nbytes())),
    "fill": lambda w: w.untyped_storage().fill_(0),
    "resize": lambda w: w.untyped_storage().resize_(0),
    "byteswap": lambda w: w.untyped_storage().byteswap(torch.float32),
    "share": lambda w: w.untyped_storage().share_memory_(),
    "save": lambda w: torch.save(w.untyped_storage(), io.BytesIO()),
}


@pytest.fixture(scope="module", params=[{"weights": "int8"}, {"max_memory": 16_000}], ids=str)
def weight(request):
    weight = rt.accelerate(network(), **request.param).up.weight
    assert isinstance(weight, rt.QuantizedWeight | rt.OffloadedWeight)
    return weight


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("name", REACHES)
def test_it_raises_and_the_weight_is_unchanged(weight, name):
    before = weight.to_torch()
    for tensor in (weight, weight.data, weight.t(), weight[3:, 1]):
        with pytest.raises(RuntimeError):
            REACHES[name](tensor)
    assert_equal(weight.to_torch(), before)


def test_the_storage_still_tells_its_size_and_names_the_way_out(weight):
    assert weight.untyped_storage().nbytes() == weight.nbytes
    with pytest.raises(RuntimeError, match="to_torch"):
        weight.untyped_storage().data_ptr()


def test_a_symbolic_tensor_cannot_be_exported():
    with pytest.raises(rt.GraphError, match="to_dlpack"):
        rt.trace(to_dlpack, torch.ones(3))


WRITERS = {
    "trace": lambda model: torch.jit.save(torch.jit.trace(model, torch.ones(48)), io.BytesIO()),
    "script": lambda model: torch.jit.save(torch.jit.script(model), io.BytesIO()),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)).save_to_buffer(),
    "lite": lambda model: torch.jit.script(model)._save_to_buffer_for_lite_interpreter(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("options", [{"weights": "int8"}, {"max_memory": 16_000}], ids=str)
@pytest.mark.parametrize("name", WRITERS)
def test_torchscript_refuses_to_save_it_until_it_is_restored(name, options):
    model = torch.nn.Sequential(*(torch.nn.Linear(48, 48) for _ in range(4))).eval()
    with pytest.raises(RuntimeError, match="storage"):
        WRITERS[name](rt.accelerate(model, **options))
    WRITERS[name](rt.restore(model))
