"""A padded nn.TransformerEncoder gives what it gave before it was accelerated."""

import copy
import io

import pytest
import torch
from common import assert_close, randn, relative_error, with_reference
from torch import nn

import remotetensor as rt

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")

X = randn(3, 6, 16)
RIGHT = torch.arange(6) >= torch.tensor([[6], [2], [4]])
MASKS = {
    "right": RIGHT,
    "every row": torch.arange(6) >= torch.tensor([[5], [2], [4]]),
    "an empty row": torch.arange(6) >= torch.tensor([[6], [0], [4]]),
    "left": RIGHT.flip(1),
    "holes": torch.tensor([[0, 1, 0, 0, 1, 1], [0, 0, 0, 1, 0, 0], [0, 0, 0, 0, 0, 0]]).bool(),
    "infinite": torch.zeros(3, 6).masked_fill(RIGHT, -torch.inf),
    "finite": RIGHT * -2.0,
    "ones": RIGHT.float(),
    "ones on the left": RIGHT.flip(1).float(),
}


class Pooling(nn.TransformerEncoder):
    def forward(self, x, src_key_padding_mask):
        return super().forward(x, src_key_padding_mask=src_key_padding_mask).mean(1)


def encoder(kind=nn.TransformerEncoder, **options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    norm = nn.LayerNorm(16)
    nn.init.normal_(norm.bias)
    return kind(layer, 2, **{"norm": norm} | options).eval()


def assert_agree(ours, theirs, x=X, mask=RIGHT):
    actual, expected = (model(x, src_key_padding_mask=mask) for model in (ours, theirs))
    # A row with nothing to attend to is NaN on one of torch's paths, and finite on the others.
    is_empty = (mask != 0).all(1) & expected.flatten(1).isnan().all(1)
    assert_close(actual[~is_empty], expected[~is_empty], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "options",
    [{}, {"norm": None}, {"mask_check": False}, {"enable_nested_tensor": False}, {"kind": Pooling}],
    ids=str,
)
@torch.no_grad()
def test_every_kind_of_padding(mask, options):
    ours, theirs = with_reference(encoder(**options))
    with rt.profile() as profile:
        assert_agree(ours, theirs, mask=MASKS[mask])
    assert profile.native["linear"] >= 6


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_it_zeroes_only_where_torch_does(training, frozen, nested):
    model = encoder(enable_nested_tensor=nested).train(training).requires_grad_(not frozen)
    assert_agree(*with_reference(model))


@torch.no_grad()
def test_nan_at_a_padded_position_does_not_spread():
    assert_agree(*with_reference(encoder()), x=X.masked_fill(RIGHT[..., None], torch.nan))


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"device": "npu", "max_memory": 9000}])
@pytest.mark.parametrize("grad", [False, True])
def test_with_wrapped_weights(options, grad):
    models = rt.accelerate(encoder(), **options), encoder()
    with torch.set_grad_enabled(grad):
        assert relative_error(*(model(X, src_key_padding_mask=RIGHT) for model in models)) < 0.02


@pytest.mark.parametrize("kind", [nn.TransformerEncoder, Pooling])
@torch.no_grad()
def test_it_copies_pickles_and_restores_as_the_encoder_that_it_is(kind):
    ours, theirs = with_reference(encoder(kind))
    assert isinstance(ours, kind) and repr(ours) == repr(theirs)
    assert_agree(copy.deepcopy(ours), theirs)
    torch.save(ours, file := io.BytesIO())
    assert b"remotetensor" not in file.getvalue()
    file.seek(0)
    for plain in (torch.load(file, weights_only=False), rt.restore(ours)):
        assert type(plain) is kind
        assert_agree(plain, theirs)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@torch.no_grad()
def test_it_can_be_scripted():
    ours, theirs = with_reference(encoder())
    assert_agree(torch.jit.script(ours), theirs)
    assert_agree(ours, theirs)


@torch.no_grad()
def test_a_trace_follows_each_mask():
    ours, theirs = with_reference(encoder())
    traced = rt.trace(lambda x, mask: ours(x, src_key_padding_mask=mask), X, RIGHT)
    for mask in (RIGHT, MASKS["left"], MASKS["every row"]):
        assert_agree(
            lambda x, src_key_padding_mask: traced(x, src_key_padding_mask), theirs, X, mask
        )


@pytest.mark.parametrize(
    "options", [{}, {"norm_first": True}, {"nhead": 1}, {"bias": False}], ids=str
)
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_a_layer_reads_float_masks_as_it_did(options, training):
    options = {"nhead": 2, "dropout": 0.0, "batch_first": True} | options
    models = with_reference(
        nn.TransformerEncoderLayer(16, dim_feedforward=32, **options).train(training)
    )
    for masks in ([None, RIGHT.float()], [torch.ones(6, 6).triu(1), None]):
        assert_close(*(model(X, *masks) for model in models), atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_a_forward_that_a_library_has_wrapped():
    from accelerate.hooks import ModelHook, add_hook_to_module

    assert_agree(rt.accelerate(add_hook_to_module(encoder(), ModelHook())), encoder())
