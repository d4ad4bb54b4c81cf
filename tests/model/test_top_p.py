"""Top-p filtering drops the very tokens that transformers' does, and seldom sorts."""

import pytest
import torch
from common import assert_equal, randn
from transformers import TopPLogitsWarper

import remotetensor as rt
from model.generators import build, prompt
from remotetensor.model.logits_processors import spare_sorting


def sorts(scores, *settings):
    """How often ours does, once its result has been compared with torch's."""
    processors = [theirs := TopPLogitsWarper(*settings)]
    spare_sorting(processors)
    with rt.profile() as profile:
        actual = processors[0](None, rt.RemoteTensor.from_torch(scores))
    assert_equal(actual, theirs(None, scores))
    return profile.native["sort"]


@pytest.mark.parametrize("length", [7, 100, 5003])
@pytest.mark.parametrize("top_p", [0.05, 0.9, 0.999])
def test_distinct_scores_need_no_sort(length, top_p):
    noise = torch.randn(24, length, generator=torch.Generator().manual_seed(length))
    rows = noise * torch.linspace(1, 8, len(noise))[:, None]
    assert sum(sorts(row[None], top_p) for row in rows) <= 2


def test_a_batch_after_top_k_with_another_filter_value():
    scores = 3 * randn(4, 300)
    assert sorts(scores.masked_fill(scores < 4, -torch.inf), 0.8, -1e4) == 0


@pytest.mark.parametrize(
    ("scores", "settings"),
    [
        (torch.tensor([[0.0, 0.0, 0.0, 1.0]]), (0.6,)),  # The cut parts a tie.
        (torch.tensor([[0.125, 0.375, 0.5]]).log(), (0.875,)),  # Rounding decides.
        (torch.tensor([[0.0, 1.0, 9.0]]), (0.5, -torch.inf, 2)),
        (torch.tensor([[0.0, 1.0, 9.0]]), (0.0,)),
        (torch.tensor([[0.0, -torch.inf, 9.0]]), (1.0,)),
        (torch.tensor([[0.0, 1.0, 9.0], [0.0, torch.nan, 1.0]]), (0.5,)),
        (torch.tensor([[0.0, torch.inf, 1.0]]), (0.5,)),
        (torch.full((1, 3), -torch.inf), (0.5,)),
        (torch.tensor([[0.0, 1.0, 9.0]]).bfloat16(), (0.5,)),
    ],
)
def test_any_doubt_is_settled_by_sorting(scores, settings):
    assert sorts(scores, *settings) == 1


def test_a_filter_that_was_changed_is_left_alone(monkeypatch):
    class Own(TopPLogitsWarper):
        pass

    monkeypatch.setattr(TopPLogitsWarper, "__call__", lambda self, ids, scores: scores)
    processors = list(given := (Own(0.5), TopPLogitsWarper(0.5)))
    spare_sorting(processors)
    assert processors == list(given)


def test_generate_uses_it():
    model = rt.accelerate(build("llama"), compile=True)
    with rt.profile() as profile:
        model.generate(**prompt("llama"), max_new_tokens=1, do_sample=True, top_p=0.5, top_k=0)
    assert profile.native["multinomial"] == 1 and not profile.native["sort"]
