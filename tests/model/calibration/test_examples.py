"""`calibration=`: the user's own examples."""

import collections

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import remotetensor as rt
from model import zoo
from model.calibration.support import (
    WIDTH,
    Language,
    assert_close,
    int4,
    mean_product,
    mean_square,
    same,
    tokens,
    values,
)
from remotetensor.model import layerwise
from remotetensor.model.calibration.sums import Sums


class Features(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, 64))


def correlated(rows, seed=0):
    mixing = torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(9))
    noise = torch.randn(rows, 6 + WIDTH, generator=torch.Generator().manual_seed(seed))
    return noise[:, :6] @ mixing + 0.1 * noise[:, 6:]


X = correlated(256)


def reusing_a_buffer():
    buffer = torch.empty(64, WIDTH)
    yield from (buffer.copy_(part) for part in X.split(64))


FORMS = {
    "tensor": lambda: X,
    "tuple": lambda: (X,),
    "dict": lambda: {"input": X},
    "mapping": lambda: collections.UserDict(input=X),
    "list": lambda: [X[:100], (X[100:200],), {"input": X[200:]}],
    "generator": reusing_a_buffer,
    "dataset": lambda: TensorDataset(X),
    "loader with labels": lambda: DataLoader(TensorDataset(X, torch.arange(256)), 50),
    "on the npu": lambda: rt.RemoteTensor.from_torch(X, "npu"),
    "with a gradient": lambda: X.clone().requires_grad_() * 1,
}


@pytest.mark.parametrize("form", FORMS)
def test_examples_come_in_many_forms(moments, form):
    int4(Features(), calibration=FORMS[form]())
    assert_close(moments["0.weight"], mean_product(X))
    assert_close(moments["2.weight"], mean_product(Features()[0](X).tanh()))


def test_a_wide_layer_gets_all_of_its_matrix(moments):
    int4(nn.Linear(600, 600), calibration=(x := torch.randn(40, 600)))
    assert_close(moments["weight"], mean_product(x))


def test_error_feedback_helps_on_other_inputs():
    x = correlated(100, seed=1)
    fitted, plain = (
        (int4(Features(), calibration=examples)(x) - Features()(x)).norm() for examples in (X, None)
    )
    assert fitted < 0.7 * plain


def test_int8_layers_and_tables_get_mean_squares(moments):
    rt.accelerate(Features(), weights="int8", calibration=X)
    assert_close(moments["0.weight"], mean_square(X))
    rt.accelerate(Language(), weights={"*": "int4", "embed": "int4"}, calibration=tokens(4, 9))
    assert moments["embed.weight"].shape == (WIDTH,)


def test_a_model_may_take_a_whole_dict_and_write_to_it(moments):
    class Whole(Features):
        def forward(self, features):
            features["y"] = super().forward(features["x"].mul_(2))

    example = {"x": X.clone()}
    int4(Whole(), calibration=example)
    assert_close(moments["0.weight"], mean_product(2 * X))
    assert same(example, {"x": X})


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "mixtral"])
def test_padding_does_not_count(moments, name):
    batch = zoo.ARCHITECTURES[name].inputs(3, 12, 2)
    lengths = batch["attention_mask"].sum(1)
    rows = [
        {key: x[None, at, : None if "decoder" in key else n] for key, x in batch.items()}
        for at, n in enumerate(lengths)
    ]
    int4(zoo.build(name), calibration=rows)
    expected = dict(moments)
    int4(zoo.build(name), calibration=batch)
    assert sum(x is not None for x in expected.values()) > 4
    assert_close(moments, expected)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_padding_masks_count_in_either_layout(moments, batch_first):
    def calibrate(*examples):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=batch_first)
        turned = [(x if batch_first else x.transpose(0, 1), *rest) for x, *rest in examples]
        int4(nn.TransformerEncoder(layer, 1), calibration=turned)
        return dict(moments)

    x, hidden = X[:14].view(2, 7, WIDTH), torch.arange(7) >= torch.tensor([[7], [3]])
    assert_close(calibrate((x, None, hidden)), calibrate((x[:1],), (x[1:, :3],)))


def test_a_global_attention_mask_hides_nothing(moments):
    class Long(Language):
        def forward(self, ids, global_attention_mask=None):
            return super().forward(ids)

    ids = tokens(3, 9)
    int4(Long(), calibration=ids)
    expected = dict(moments)
    int4(Long(), calibration=(ids, torch.zeros_like(ids)))
    assert_close(moments, expected)


def test_layers_with_one_input_share_a_matrix():
    sums = Sums({"a", "b", "c"}, WIDTH * WIDTH * 4)
    for name, rows in (("a", X), ("b", X.clone()), ("c", X + 1)):
        sums.add((name, 0), rows)
    sums.flush()
    assert sums.products("a") is sums.products("b") and sums.wanted == {"a", "b"}


def test_several_passes_give_what_one_does(monkeypatch):
    calls = []

    class Counted(Language):
        def forward(self, ids):
            calls.append("begun")
            self.up(super().forward(ids)[..., :WIDTH])
            self.last(self.embed(ids))
            calls.append("ended")

    def quantized():
        model = Counted()
        model.last = nn.Linear(WIDTH, 7)
        calls.clear()
        return values(int4(model, calibration=[tokens(4, 9), tokens(2, 30, seed=1)]))

    expected = quantized()
    assert calls.count("begun") == 2
    monkeypatch.setattr(layerwise, "_LEAST_FOR_MOMENTS", 0)
    assert same(quantized(), expected)
    assert calls.count("begun") > calls.count("ended") >= 2


def failing():
    yield X
    raise KeyError("the user's own")


BAD = {
    "empty": ([], ValueError, "no examples"),
    "no rows": (X[:0], ValueError, "reached no weight"),
    "text": ("hello", TypeError, "tokenize"),
    "texts": (["hello"], TypeError, "example 0 .* tokenize"),
    "array": (X.numpy(), TypeError, "not ndarray"),
    "number": (3, TypeError, "not int"),
    "shape": ([X, X[:, :5]], ValueError, "example 1 .*shapes"),
    "a tuple of examples": ((X, X), ValueError, "a list is several"),
    "nan": ([X, X / 0 * 0], ValueError, "0.weight inputs that are not finite"),
    "generator": (failing(), KeyError, "the user's own"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_examples_raise_and_change_nothing(name):
    examples, error, message = BAD[name]
    model = Features()
    with pytest.raises(error, match=message):
        int4(model, calibration=examples)
    assert same(values(model), values(Features()))
    assert {type(x) for x in model.parameters()} == {nn.Parameter}


def test_examples_need_something_to_quantize():
    with pytest.raises(ValueError, match="give `weights`"):
        rt.accelerate(Features(), calibration=X)
    with pytest.warns(UserWarning, match="had no effect"):
        int4(int4(Features()), calibration=X)
