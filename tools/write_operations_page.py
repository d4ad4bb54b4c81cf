"""Writes docs/operations.md from the cases that check the kernels.

Run it after adding a case: `python tools/write_operations_page.py`.
"""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from remotetensor.testing.checks import CASES, FAMILIES
from remotetensor.testing.checks.case import ALL_DTYPES, FLOATS, INTEGERS, dtype_name

PAGE = Path(__file__).parents[1] / "docs" / "operations.md"

INTRODUCTION = """\
# Operations

<!-- Written by tools/write_operations_page.py. Change the tool or the cases, not this page. -->

Every torch function works on a RemoteTensor. Those in the table run on our kernels, with
broadcasting, torch's type promotion and any strides. Every other call falls back to torch, on the
same memory. `rt.profile()` shows which calls did and why, and `rt.strict()` makes them raise.

## Native operations

Floats are float32, float64, bfloat16 and float16. Integers are int32 and int64. All dtypes are
those, bool, int16, int8 and uint8.

| Family | Input dtypes | Operations |
|---|---|---|
"""

REST = """
`rsub` and `rdiv` are `number - tensor` and `number / tensor`. `batch_norm` in training is native
on the CPU, in float32 and float64. `mean`, `softmax` and `log_softmax` take integers and bool with
`dtype=`. `clamp` and `pow` take bool beside an operand of another dtype.
`multi_head_attention_forward` runs as the native calls inside it. On a processor with bfloat16
instructions, bfloat16 matmuls of over 2^24 multiply-adds go to torch, which uses them.

Layers run natively on the CPU only. `rnn_tanh`, `rnn_relu`, `gru` and `lstm` are what `nn.RNN`,
`nn.GRU` and `nn.LSTM` call, `grouped_mm` is a mixture of experts' matmul of rows by a stack of
matrices, and a transposed convolution must not be dilated or have a stride larger than its filter.
`linalg_norm` is `torch.linalg.norm` for vector norms and Frobenius's.

Some operations on images and volumes are native only in part:

| Operation | Left to torch |
|---|---|
| `conv3d` | Depthwise filters on small slices |
| `conv3d`, channels-last | Half types, and large calls but for Winograd's, 1x1x1 or few filters |
| `conv_transpose3d` | Channels-last, and filters that overlap or leave gaps |
| `interpolate` | Antialiasing, and a few very long lines |
| `grid_sample` | Volumes, reflection, other modes than bilinear, few channels and sparse grids |
| `pad` | Negative circular widths |
| `pixel_shuffle` | Large channels-last inputs, by a factor of 2 or 3 |
| `instance_norm` | Calls that update running statistics |
| Max pools | Calls that return indices |
| 1-d pools | A few long signals, and small windows of maxima over long ones |

In float32, a convolution with 3x3 filters and a stride of 1 uses
[Winograd's method](graphs.md#what-is-fused) where the input is large enough to pay for
transforming the filters. Filters of whole numbers are summed directly, so counts stay exact.

Selection, `scatter` and `take_along_dim` run natively on the CPU only. `sort`, `argsort` and `topk`
leave ties where torch does, and `multinomial` gives torch's samples and leaves its generator in the
same state. That depends on how torch was built, so these four are compared with it on import, and
one that differs is left to it. So are a stable sort, over 64 rows of up to 16 elements, several
samples with replacement or of over a 64th of the categories, and a large `isin` among more than 16
floats, or integers that lie far apart.

The training kernels run on the CPU only, from the sizes that [Training](training.md) gives.

`rt.functional` adds two operations that torch lacks:

| Function | Result |
|---|---|
| `grn(x, bias=1e-12)` | `x / sqrt(sum(x * x, dim=1, keepdim=True) + bias)` |
| `normalize_sum(x, dim)` | `x / sum(x, dim, keepdim=True)` |

## Views

These share the buffer and stay on the device: `view`, `reshape`, `flatten`, `permute`,
`transpose`, `.T`, `squeeze`, `unsqueeze`, `expand`, `narrow`, `select`, `unfold`, `chunk`, `split`,
slicing with steps and `set_`. The result of indexing by tensors stays on the device too. On the
CPU, assigning a number to a slice is a native `fill_`.

## Fallbacks

A native operation still goes to torch in these cases:

| Case | Examples |
|---|---|
| The arguments are invalid | You get torch's own error |
| A dtype or option has no kernel | complex, integer matmuls, `return_indices`, `max_norm` |
| A shape has no kernel | more than 8 dimensions, an empty reduction |
| The output is awkward | an `out=` that must be resized, or that overlaps an input |
| A gradient has no formula here | see [Training](training.md) |
| A mode acts inside torch | autocast, `torch.func`, forward AD, tracing, a `TorchDispatchMode` |
| An operand is special | sparse, lazily negated, another tensor subclass |

Among the operations that run in torch and give a RemoteTensor back:

| Kind | Operations |
|---|---|
| Order and counts | `cummax`, `kthvalue`, `median`, `mode`, `histc`, `nonzero` |
| Matrices | `renorm`, `trace`, `tril`, `triu`, `diag`, `cross`, adding a sparse tensor |
| Selecting | `masked_select`, `masked_scatter_`, `scatter_add_`, `resize_` |
| Writing by index | `index_add_`, `index_fill_`, and `index_copy_` of small, scattered slices |
| Recurrent layers | with gradients or active dropout, on packed sequences, or with `proj_size` |
| `torch.linalg` solvers | `solve`, `lstsq`, `solve_triangular`, `inv` |
| `torch.linalg` factors | `eig`, `eigh`, `svd`, `cholesky`, `qr`, `lu` |
| Random fills | `uniform_`, `normal_`, `cauchy_`, `log_normal_`, `geometric_` |

The random fills give torch's numbers for torch's seed.

## Checking the kernels on your machine

```sh
python -m remotetensor check                             # Every operation
python -m remotetensor check conv2d linear --device npu  # Only these, on that device
```

{counts}

| Operations | Agreement with torch |
|---|---|
| `add`, `sub`, `mul`, `div`, rounding, casts, data movement | Bit for bit, except a NaN's payload |
| Integer and bool results, minima, maxima, `clamp`, `relu` | Equal; a zero's sign may differ |
| Math, `pow`, most activations | 6 epsilons of each element |
| Formulas that cancel, such as `gelu` and `lerp` | 16 epsilons of each element, or of 1 |
| Reductions, norms, matmuls, networks | 32 to 256 epsilons of the largest element |

The half types compute in float32: they get its tolerance, and two of their own epsilons. Where
there is a tolerance, an element may agree with torch's float64 result instead.
"""


def describe(dtypes: set[torch.dtype]) -> str:
    words = []
    for word, group in {"all": ALL_DTYPES, "floats": FLOATS, "integers": INTEGERS}.items():
        if dtypes.issuperset(group):
            words.append(word)
            dtypes = dtypes.difference(group)
    return ", ".join(words + sorted(map(dtype_name, dtypes)))


def table_rows() -> Iterator[str]:
    for family, cases in FAMILIES.items():
        dtypes: dict[str, set[torch.dtype]] = defaultdict(set)
        for case in cases:
            dtypes[case.operation].update(case.dtypes)
        names = defaultdict(list)
        for name in sorted(dtypes):
            names[describe(dtypes[name])].append(f"`{name}`")
        for description in sorted(names):
            yield f"| {family} | {description} | {', '.join(names[description])} |\n"


def page() -> str:
    counts = (
        f"The command runs {len(CASES)} cases of {len({case.operation for case in CASES})} "
        "operations in each of their dtypes, and compares values, dtype, shape and strides with "
        "torch's. It exits with status 1 on a mismatch or a fallback. `REMOTETENSOR_ISA` chooses "
        "the instruction set."
    )
    return INTRODUCTION + "".join(table_rows()) + REST.format(counts=textwrap.fill(counts, 100))


if __name__ == "__main__":
    PAGE.write_text(page())
