"""Each planted mistake raises as on CUDA, and all that CUDA accepts passes."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.usefixtures("gpus"), pytest.mark.filterwarnings("ignore::UserWarning")]

MIXED = "Expected all tensors to be on the same device"


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def leaf():
    return ones(3, requires_grad=True)


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.layers = torch.ones(3), [nn.Linear(3, 3)]


def with_backward(backward):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    Custom.backward = staticmethod(lambda ctx, gradient: backward(gradient))
    Custom.apply(leaf()).sum().backward()


def with_hook(hook):
    y = leaf() * 2
    y.register_hook(hook)
    y.sum().backward()


def with_module_hook(hook):
    layer = nn.Linear(3, 3).cuda()
    layer.register_full_backward_hook(lambda _, inputs, outputs: (hook(inputs[0]),))
    layer(leaf()).sum().backward()


def step_after_moving(**options):
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.Adam(layer.parameters(), **options)
    for device in ("cpu", "cuda"):
        layer.to(device)(torch.ones(3, device=device)).sum().backward()
        optimizer.step()


def under_autocast(function):
    with torch.autocast("cuda"):
        function()


MISTAKES = {
    "an input left on the host": (lambda: nn.Linear(3, 3).cuda()(torch.ones(3)), MIXED),
    "a model left on the host": (lambda: nn.Conv1d(1, 1, 1)(ones(1, 3)), MIXED),
    "a tensor that is no buffer": (lambda: Unregistered().cuda().scale * ones(3), MIXED),
    "layers in a plain list": (lambda: Unregistered().cuda().layers[0](ones(3)), MIXED),
    "labels": (lambda: F.cross_entropy(ones(2, 3), torch.tensor([0, 1])), MIXED),
    "class weights": (
        lambda: F.cross_entropy(ones(2, 3), ones(2).long(), torch.ones(3)),
        MIXED,
    ),
    "positions": (lambda: nn.Embedding(3, 2).cuda()(torch.arange(3)), MIXED),
    "a mask": (lambda: ones(3).masked_fill(torch.ones(3).bool(), 0), MIXED),
    "a mask of one": (lambda: ones(3).masked_fill(torch.tensor(True), 0), MIXED),
    "a grid": (lambda: torch.meshgrid(ones(2), torch.ones(2), indexing="ij"), MIXED),
    "a scattered scalar": (lambda: ones(3).scatter(0, ones(1).long(), torch.ones(())), MIXED),
    "a histogram": (lambda: ones(3).histogram(2), "from the 'CUDA' backend"),
    "an integer convolution": (lambda: F.conv1d(*ones(2, 1, 1, 1).long()), "for 'Long'"),
    "a stream for the host": (
        lambda: torch.ones(1).record_stream(torch.cuda.Stream()),
        "from the 'CPU' backend",
    ),
    "an attention mask": (
        lambda: F.scaled_dot_product_attention(*ones(3, 1, 2, 2), torch.zeros(2, 2)),
        MIXED,
    ),
    "a hidden state": (lambda: nn.GRU(2, 2).cuda()(ones(1, 2), torch.zeros(1, 2)), MIXED),
    "running statistics": (lambda: F.batch_norm(ones(2, 2), *torch.ones(2, 2)), MIXED),
    "a join": (lambda: torch.cat([ones(3), torch.ones(3)]), MIXED),
    "a stack of scalars": (lambda: torch.stack([ones(()), torch.ones(())]), MIXED),
    "a sum on the host": (lambda: torch.zeros(()).add_(ones(())), MIXED),
    "a device's scalar": (lambda: torch.ones(3) * ones(()), MIXED),
    "an output": (lambda: torch.neg(ones(3), out=torch.empty(3)), MIXED),
    "a gather's index": (lambda: ones(3).gather(0, torch.tensor([0])), MIXED),
    "a comparison": (lambda: torch.equal(ones(3), torch.ones(3)), MIXED),
    "one element": (lambda: ones(3) + torch.ones(1), MIXED),
    "a list of tensors": (lambda: torch._foreach_add([ones(3)], [torch.ones(3)]), MIXED),
    "a sparse operand": (lambda: torch.eye(3).to_sparse() @ ones(3, 3), MIXED),
    "inside vmap": (lambda: torch.func.vmap(lambda x: x + torch.ones(3))(ones(2, 3)), MIXED),
    "in inference mode": (torch.inference_mode()(lambda: ones(3) @ torch.ones(3)), MIXED),
    "a device's indices": (lambda: torch.ones(3)[ones(2).long()], "indices should be either"),
    "values put by index": (lambda: ones(3).__setitem__([0, 1], torch.ones(2)), MIXED),
    "two GPUs": (lambda: ones(3) + ones(3).to(1), "cuda:0 and cuda:1"),
    "another GPU's scalar": (lambda: ones(3) + ones(()).to(1), "cuda:0 and cuda:1"),
    "a GPU that is not there": (lambda: ones(3).to("cuda:2"), "invalid device ordinal"),
    "numpy": (lambda: ones(3).numpy(), "can't convert cuda:0 device type tensor to numpy"),
    "apply_": (lambda: ones(3).apply_(abs), "only implemented on CPU"),
    "lengths": (lambda: pack_padded_sequence(ones(2, 1, 1), ones(1).long()), "1D CPU int64"),
    "split points": (lambda: ones(3).tensor_split(ones(1).long()), "to be on cpu"),
    "the host's generator": (
        lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        "Expected a 'cuda' device type for generator but found 'cpu'",
    ),
    "a GPU's generator": (
        lambda: torch.randperm(3, generator=torch.Generator("cuda")),
        "Expected a 'cpu' device type for generator but found 'cuda'",
    ),
    "pinning": (lambda: ones(3).pin_memory(), "cannot pin 'torch.cuda.FloatTensor'"),
    "an integer matmul": (lambda: ones(2, 2).long() @ ones(2, 2).long(), "addmm_cuda.*'Long'"),
    "BCE in autocast": (
        lambda: under_autocast(lambda: F.binary_cross_entropy(ones(1), ones(1))),
        "unsafe to autocast",
    ),
    "an assigned gradient": (lambda: setattr(leaf(), "grad", torch.ones(3)), "assign a gradient"),
    "an optimizer's state": (step_after_moving, "same device"),
    "the same, one by one": (lambda: step_after_moving(foreach=False), MIXED),
    "a first gradient": (lambda: (leaf() * 2).backward(torch.ones(3)), "expected device cuda:0"),
    "inside a backward": (lambda: with_backward(lambda g: g * torch.ones(3)), MIXED),
    "out of a backward": (
        lambda: with_backward(lambda g: torch.ones(g.shape)),
        "CustomBackward returned an invalid gradient at index 0 - expected device cuda:0",
    ),
    "inside a hook": (lambda: with_hook(lambda g: g + torch.ones(3)), MIXED),
    "out of a hook": (lambda: with_hook(lambda g: g.cpu()), "has changed the type of value"),
    "numpy in a hook": (lambda: with_hook(lambda g: g.numpy()), "can't convert cuda:0"),
    "inside a module's hook": (lambda: with_module_hook(lambda g: g * torch.ones(3)), MIXED),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises(name):
    mistake, message = MISTAKES[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake()


def test_the_error_says_where_each_tensor_was_made():
    line = inspect.currentframe().f_lineno
    layer = nn.Linear(3, 2).cuda()
    x = torch.from_numpy(torch.ones(4, 3).numpy())
    with pytest.raises(RuntimeError) as error:
        layer(x[1:])
    assert str(error.value).splitlines() == [
        f"{MIXED}, but found at least two devices, cuda:0 and cpu! (in linear)",
        f"  cuda:0: float32 [2, 3], made at {__file__}:{line + 1}",
        f"  cpu: float32 [3, 3], made at {__file__}:{line + 2}",
    ]


def assigned(x, index, value):
    x[index] = value
    return x


def packed(x, _):
    sequence = pack_padded_sequence(x.view(3, 2, 1), torch.tensor([1, 3]), enforce_sorted=False)
    output, lengths = pad_packed_sequence(nn.LSTM(1, 2).to(x.device)(sequence)[0])
    assert sequence.batch_sizes.is_cpu and lengths.is_cpu
    return output


# Each gets a tensor and an integer scalar on the device, and gives a result in the place named.
ACCEPTED = {
    "cuda:1": {
        "a host scalar": lambda x, n: torch.tensor(2.0) - x * torch.tensor(3),
        "where": lambda x, n: torch.where(x > 2, x, torch.tensor(0.0)),
        "a fill value": lambda x, n: x.masked_fill(x > 2, torch.tensor(1.0)),
        "host indices": lambda x, n: x[torch.tensor([0, 2])][[1, 0]],
        "a host mask": lambda x, n: assigned(x, torch.arange(6) > 2, torch.tensor(9.0)),
        "index_put": lambda x, n: x.index_put((torch.tensor([1]),), x[:1]),
        "copy_": lambda x, n: x.copy_(torch.ones(6)),
        "a slice's values": lambda x, n: assigned(x, slice(2), torch.ones(2)),
        "a shape": lambda x, n: x.view_as(torch.ones(2, 3)),
        "split points": lambda x, n: x.tensor_split(torch.tensor([2]))[1],
        "lengths": packed,
        "ctc": lambda x, n: F.ctc_loss(
            x.view(3, 1, 2).log_softmax(2), *torch.ones(1, 1, 1).long(), *torch.tensor([[3], [1]])
        ),
        "lists across devices": lambda x, n: torch._foreach_neg([torch.ones(1), x])[1],
        "pad_sequence": lambda x, n: pad_sequence([x, torch.ones(2)]),
        "new": lambda x, n: x.new([1, 2]) + x.new_tensor([1.0]) + x.new_zeros(2),
        "as_tensor": lambda x, n: torch.as_tensor(x, dtype=torch.int32),
        "from NumPy": lambda x, n: torch.as_tensor(torch.ones(2).numpy(), device=x.device),
        "type_as": lambda x, n: torch.ones(2).long().type_as(x),
        "a legacy type": lambda x, n: x.type(x.long().type()),
        "a copy": lambda x, n: copy.deepcopy(x),
        "growing": lambda x, n: torch.add(x, 1, out=x.new_empty(0)),
        "sparse": lambda x, n: (x.view(2, 3).to_sparse() @ x.view(3, 2)).to_sparse_csr().to_dense(),
        "nested": lambda x, n: torch.nested.nested_tensor([x, x[1:]]).to_padded_tensor(0),
        "jagged": lambda x, n: (torch.nested.nested_tensor([x], layout=torch.jagged) * 2).values(),
        "jacrev": lambda x, n: torch.func.jacrev(torch.sin)(x),
        "a distribution": lambda x, n: torch.distributions.Normal(x, 1.0).log_prob(x),
        "TorchScript": lambda x, n: torch.jit.CompilationUnit("def f(x):\n  return x + 1\n").f(x),
        "torch.compile": lambda x, n: torch.compile(lambda y: y + 1, fullgraph=True)(x),
    },
    "cpu": {
        "a size": lambda x, n: torch.zeros(n) + torch.arange(n) + torch.ones(4).view(n, -1),
        "an index": lambda x, n: torch.arange(4)[n] + torch.arange(4)[:n].narrow(0, 0, n),
        "a fill value": lambda x, n: torch.ones(2).fill_(n),
        "scalars in a list": lambda x, n: torch.tensor([n, x[0]]),
        "copy_": lambda x, n: torch.ones(6).copy_(x),
        "a slice's values": lambda x, n: assigned(torch.ones(7), slice(6), x),
        "a named host": lambda x, n: torch.ones_like(x, device="cpu") + x.to(torch.ones(1)),
        "lists across devices": lambda x, n: torch._foreach_neg([x, torch.ones(1)])[1],
        "a legacy type": lambda x, n: x.type(torch.LongTensor),
    },
}


@pytest.mark.parametrize(("place", "name"), [(at, x) for at in ACCEPTED for x in ACCEPTED[at]])
def test_what_cuda_accepts_passes(place, name):
    results = []
    for device in ("cpu", "cuda:1"):
        torch.manual_seed(0)
        operands = torch.arange(6.0, device=device), torch.tensor(2, device=device)
        results.append(ACCEPTED[place][name](*operands))
    assert results[1].device == torch.device(place)
    torch.testing.assert_close(results[1].cpu(), results[0])


def test_a_move_copies_and_staying_does_not():
    host = torch.ones(2)
    x = host.cuda()
    for copied in (x.cpu(), x.cuda(1), x.to("cuda", copy=True), host):
        copied.zero_()
    assert x.tolist() == [1, 1]
    assert x.cuda() is x.to("cuda:0") is x.to(x) is torch.as_tensor(x, device=0) is x
    assert type(x) is torch.Tensor and x.is_cuda and not x.is_cpu and x.get_device() == 0
    assert repr(x) == f"{x}" == "tensor([1., 1.], device='cuda:0')"
    assert isinstance(x, torch.cuda.FloatTensor) and torch.cuda.LongTensor([1]).is_cuda


def test_a_deep_copy_has_its_gradient_on_the_device():
    (x := leaf()).sum().backward()
    copied = copy.deepcopy(x)
    assert copied.is_cuda and copied.grad.is_cuda and torch.equal(copied.grad, x.grad)


def test_gradients_are_where_their_tensors_are():
    tensors = [torch.ones(3, device=x, requires_grad=True) for x in ("cpu", "cuda:0", "cuda:1")]
    tensors.append(scalar := torch.tensor(2.0, requires_grad=True))
    seen = {}
    for index, tensor in enumerate(tensors):
        tensor.register_hook(lambda g, index=index: seen.update({index: g.device}))
    host, first, second = tensors[:3]
    loss = ((host.cuda() * first).to(1) * second * scalar)[1:].cpu().sum()
    found = torch.autograd.grad(loss, tensors, retain_graph=True)
    loss.backward()
    for index, (tensor, gradient) in enumerate(zip(tensors, found, strict=True)):
        assert tensor.grad.device == gradient.device == seen[index] == tensor.device
    assert host.grad.tolist() == [0, 2, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_on_the_device_with_the_same_numbers(reentrant):
    def block(x):
        return F.dropout(x * torch.arange(3, device=x.device), 0.5).sin()

    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x = ones(8, 3, requires_grad=True)
        run(x).sum().backward()
        gradients.append(x.grad)
    assert gradients[0].any() and torch.equal(*gradients)


def test_a_subclass_sees_the_device_in_its_handler():
    class Padded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.neg:
                return torch.zeros(1, device="cuda:1") + args[0].as_subclass(torch.Tensor)
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.ones(2).as_subclass(Padded).cuda(1)
    assert type(x * 2) is Padded and torch.neg(x).device == x.device
    assert x.device.index == 1
    with pytest.raises(RuntimeError, match=MIXED):
        x + torch.ones(2)


def test_data_parallel_spreads_a_batch():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    layer(x).sum().backward()
    expected, seen = layer.weight.grad.clone(), set()
    layer.zero_grad()
    layer.register_forward_hook(lambda _, inputs, output: seen.add(output.device.index))
    nn.DataParallel(layer.cuda())(x).sum().backward()
    assert seen == {0, 1}
    torch.testing.assert_close(layer.weight.grad, expected.cuda())
