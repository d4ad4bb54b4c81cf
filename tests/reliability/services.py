"""Work as a long-running program does it: on captured models, and on simulated devices."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from common import assert_close, convnet, mlp, relative_error, small_transformer
from model import generators
from model.captured import Net

import remotetensor as rt
from reliability.workloads import CLOSE, Service, size, values


def tokens(chance, *shape):
    return 4 + (values(chance, *shape) * 100).long() % 40


def beside_uncaptured(model, **options):
    """A captured copy, and what it has to agree with."""
    captured = rt.accelerate(copy.deepcopy(model), compile=True, **options)
    return captured, rt.accelerate(model, **options) if "weights" in options else model


class Captured(Service):
    """All threads share the models, and each call has another shape."""

    def __init__(self):
        self._nets = [beside_uncaptured(Net(), **x) for x in ({}, {"weights": "int8"})]
        self._images = beside_uncaptured(convnet().eval(), freeze=True)
        self._encoder = beside_uncaptured(small_transformer("bert")[0])
        self._decoders = [beside_uncaptured(generators.build(x)) for x in ("llama", "mistral")]
        self._original = Net()
        self.captured = [x for x, _ in (*self._nets, self._images, self._encoder, *self._decoders)]

    @torch.no_grad()
    def rows(self, chance):
        model, reference = chance.choice(self._nets)
        x = values(chance, size(chance, 200), 64)
        assert relative_error(model(x), reference(x)) < 1e-2

    @torch.no_grad()
    def images(self, chance):
        model, reference = self._images
        x = values(chance, size(chance, 4), 3, 4 + size(chance, 40), 4 + size(chance, 40))
        assert_close(model(x), reference(x), **CLOSE)

    @torch.inference_mode()
    def padded_texts(self, chance):
        model, reference = self._encoder
        ids = tokens(chance, size(chance, 6), size(chance, 60))
        lengths = torch.tensor([chance.randint(1, ids.size(1)) for _ in ids])
        mask = (torch.arange(ids.size(1)) < lengths[:, None]).long()
        assert_close(model(ids, mask)[0], reference(ids, mask)[0], **CLOSE)

    @torch.no_grad()
    def generation(self, chance):
        """Each step's logits are those of torch's one pass over the whole reply."""
        model, reference = chance.choice(self._decoders)
        ids, count = tokens(chance, chance.randint(1, 3), size(chance, 16)), chance.randint(2, 12)
        reply = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=chance.random() < 0.5,
            return_dict_in_generate=True,
            output_logits=True,
        )
        expected = reference(torch.tensor(reply.sequences.tolist())).logits[:, -count - 1 : -1]
        assert_close(torch.stack(reply.logits, 1), expected, **CLOSE)

    @torch.no_grad()
    def passing_model(self, chance):
        """It is traced while the other threads go on, and then dropped."""
        model = copy.deepcopy(self._original)
        rt.accelerate(model, compile=True, freeze=chance.random() < 0.5)
        for _ in range(4):
            x = values(chance, 1 + size(chance, 20), 64)
            assert_close(model(x), self._original(x), **CLOSE)

    def all_work(self):
        work = {self.rows: 12, self.images: 8, self.padded_texts: 8}
        return work | {self.generation: 3, self.passing_model: 1}


class Simulated(Service):
    """Rounds take turns at two GPUs and at the NPUs."""

    def __init__(self):
        self._small = [(mlp(), (8,)), (convnet(), (3, 8, 8))]
        self._kind = None

    @contextlib.contextmanager
    def context(self, number):
        self._kind = "npu" if number % 2 else "cuda"
        with rt.npu.device_mode() if number % 2 else rt.testing.simulate_cuda(devices=2):
            yield
            held = [torch.get_device_module().memory_allocated(index) for index in range(2)]
        assert held == [0, 0]

    def _device(self, chance):
        return f"{self._kind}:{chance.randrange(2)}"

    def training(self, chance):
        (original, shape), device = chance.choice(self._small), self._device(chance)
        model, reference = copy.deepcopy(original).to(device), copy.deepcopy(original)
        x = values(chance, 1 + size(chance, 16), *shape)
        for each, batch in (model, x.to(device)), (reference, x):
            each(batch).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.01).step()
        assert {str(x.grad.device) for x in model.parameters()} == {device}
        assert_close(model.cpu().state_dict(), reference.state_dict(), **CLOSE)

    def transfers(self, chance):
        x, here, there = values(chance, size(chance, 300), 64), *map(self._device, [chance] * 2)
        noise = torch.rand(x.shape, device=there)
        result = F.gelu(x.to(here)).to(there) + noise
        assert str(result.device) == there
        assert_close(result.cpu(), F.gelu(x) + noise.cpu(), **CLOSE)

    def mistakes(self, chance):
        x = values(chance, 1 + size(chance, 100))
        with pytest.raises(RuntimeError, match="same device"):
            x.to(self._device(chance)) + x

    def all_work(self):
        return {self.training: 2, self.transfers: 6, self.mistakes: 2}
