"""Strategies for shapes, layouts and values, and the assertion that every property ends in."""

import math
import os

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from remotetensor.testing.checks.case import Random, compare_with_torch

# Either side of every vector width, tile and block that is not too large to try often.
BOUNDARIES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 25, 31, 32, 33, 48, 63, 64, 65, 97]
BOUNDARIES += [127, 128, 129, 193, 255, 257, 511, 513, 769, 1023, 1025, 2047, 2049, 4097, 8193]
BOUNDARIES += [16385, 70001, 140003]

LAYOUTS = ["dense", "permuted", "channels last", "offset", "stepped", "expanded", "odd strides"]


def examples(count):
    """Makes a test of a function that takes a `Draw`."""
    fuzzing = int(os.environ.get("FUZZ_EXAMPLES", 0))
    configure = settings(
        max_examples=fuzzing or count,
        derandomize=not fuzzing,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: configure(given(draw=st.builds(Draw, st.data()))(test))


def special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return torch.tensor([info.min, info.min + 1, info.max, 0, 1, -1]).to(dtype)
    info = torch.finfo(dtype)
    sizes = [math.nan, math.inf, 0, info.tiny * info.eps, info.tiny / 2, info.tiny, info.max]
    sizes += [info.eps, 0.5, 1, 1.5, 2.5, 20.5, 88, 100, 1 / info.eps]
    return torch.tensor(sizes + [-size for size in sizes], dtype=torch.float64).to(dtype)


class Draw:
    """The choices of one example. Hypothesis picks the structure, and a seed the elements."""

    def __init__(self, data):
        self._draw = data.draw
        self._seed = self.integer(0, 2**16)
        torch.set_num_threads(self.choice([1, 2, 5]))

    def integer(self, low, high):
        return self._draw(st.integers(low, high))

    def choice(self, options):
        return options[self._draw(st.sampled_from(range(len(options))))]

    def flag(self):
        return self._draw(st.booleans())

    def permutation(self, items):
        return self._draw(st.permutations(list(items)))

    def random(self, dtype):
        self._seed += 1
        return Random(dtype, self._seed)

    def size(self, most):
        return self.choice([size for size in BOUNDARIES if size <= max(most, 1)])

    def shape(self, rank, most_elements):
        sizes = []
        for _ in range(rank):
            sizes.append(self.size(most_elements // math.prod(sizes)))
        return self.permutation(sizes)

    def any_shape(self, least_rank=1):
        return self.shape(self.integer(least_rank, 4), self.choice([300, 5000, 150_000]))

    def broadcast_from(self, shape):
        """A shape that broadcasts to this one."""
        if self.flag():
            return shape
        return [size if self.flag() else 1 for size in shape[self.integer(0, len(shape)) :]]

    def sprinkled(self, x, values):
        """Maybe with some of `values` in place of one, a few or half of the elements."""
        count = self.choice([0, 1, 5, x.numel() // 2])
        random = self.random(x.dtype)
        places = random.indices(count, below=x.numel())
        x.view(-1)[places] = values.to(x.dtype)[random.indices(count, below=len(values))]
        return x

    def laid_out(self, x, layouts=LAYOUTS):
        """A tensor of the same shape, and the same values unless it is expanded."""
        layout = self.choice(layouts)
        if layout == "dense" or x.dim() == 0:
            return x
        dims = list(range(x.dim()))
        dim = self.choice(dims)
        if layout == "expanded":
            return x.narrow(dim, 0, 1).expand(x.shape)
        if layout == "odd strides":
            pairs = zip(x.shape, x.stride(), strict=True)
            return x.as_strided(x.shape, [s if n > 1 else self.choice([0, 1, 7]) for n, s in pairs])
        if layout == "channels last":
            dims = dims[:1] + dims[2:] + dims[1:2]
        elif layout == "permuted" or self.flag():
            dims = self.permutation(dims)
        step, start = {"stepped": (self.choice([2, 3]), 0), "offset": (1, 3)}.get(layout, (1, 0))
        shape = list(x.shape)
        shape[dim] = start + step * shape[dim]
        # A kernel that reads the gaps shows it in its result.
        memory = torch.empty_permuted(shape, dims, dtype=x.dtype)
        memory.fill_(math.nan if x.is_floating_point() else 99)
        return memory[(slice(None),) * dim + (slice(start, None, step),)].copy_(x)

    def tensor(self, shape, dtype, specials=None, layouts=LAYOUTS, **bounds):
        x = self.random(dtype)(*shape, **bounds)
        if specials is not None and dtype.is_floating_point:
            x = self.sprinkled(x, torch.tensor(specials))
        return self.laid_out(x, layouts)


def assert_as_torch(function, arguments, tolerance):
    """Our kernels ran, and gave torch's values, dtype, shape and strides."""
    described = [
        (x.dtype, tuple(x.shape), x.stride()) if isinstance(x, torch.Tensor) else x
        for x in arguments
    ]
    problem = compare_with_torch(function, arguments, tolerance)
    assert problem is None, f"{problem}: {function} of {described}"
