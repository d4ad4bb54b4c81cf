"""Which calls of `generate` are traced, and when."""

import copy
import math
import types

import pytest
import torch
from common import assert_equal

import remotetensor as rt
from model import zoo
from remotetensor.graph.frontends.traced_graph import TracedGraph
from remotetensor.model import schedule
from remotetensor.model.capture import captured_forwards

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

TOKENS = 8


@pytest.fixture(autouse=True)
def _only_counts_decide(monkeypatch):
    monkeypatch.setattr(schedule, "_LEAST_GAIN", 0)


class ModelPair:
    def __init__(self, model):
        self.plain, self.model = copy.deepcopy(model), rt.accelerate(model, compile=True)

    def generate(self, batch=1, length=6, padded=False, turns=1, **options):
        """Checks the tokens. Gives the new graphs, and how many of the model's calls were eager."""
        ids, mask = zoo.text(batch, length, padded).values()
        options |= {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
        before = rt.explain(self.model)
        assert_equal(*(_chat(x, ids, mask.flip(1), turns, options) for x in self.both))
        after = rt.explain(self.model)
        replays = after.captured.get("", 0) - before.captured.get("", 0)
        return after.graphs - before.graphs, TOKENS * turns - replays

    @property
    def both(self):
        return self.model, self.plain


def _chat(model, ids, mask, turns, options):
    cache = None
    for _ in range(turns):
        out = model.generate(
            ids, attention_mask=mask, past_key_values=cache, return_dict_in_generate=True, **options
        )
        ids, cache = torch.cat([out.sequences, ids[:, -3:]], 1), out.past_key_values
        mask = torch.ones_like(ids)
    return ids


def _warm_llama():
    pair = ModelPair(zoo.build("llama"))
    assert pair.generate() == (2, 0)
    return pair


# With 4 heads of 8 in 32, and 2 heads in Llama's cache, these are equal to other sizes by chance.
@pytest.mark.parametrize(
    ("name", "graphs", "batch", "length"),
    [
        ("llama", 2, 1, 8),
        ("llama", 2, 2, 2),
        pytest.param("gpt2", 2, 4, 4, marks=pytest.mark.slow),
        pytest.param("t5", 4, 1, 2, marks=pytest.mark.slow),
        pytest.param("bart", 4, 4, 8, marks=pytest.mark.slow),
    ],
)
def test_one_generate_warms_up_for_all_lengths(name, graphs, batch, length):
    pair = ModelPair(zoo.build(name))
    assert pair.generate(batch, length) == (graphs, 0)
    for other in (5, 2, 32, 4, 8):
        assert pair.generate(batch + other * (batch > 1), other) == (0, 0)
    replays = rt.explain(pair.model).replays
    assert replays == 6 * (TOKENS + pair.model.config.is_encoder_decoder)


@pytest.mark.slow
def test_a_caches_count_of_tokens_is_symbolic_from_the_first_step():
    config = (model := zoo.build("mistral")).config
    config.sliding_window = 100
    pair = ModelPair(model)
    assert [pair.generate(length=n) for n in (6, 20)] == [(2, 0), (0, 0)]


@pytest.mark.slow
def test_a_first_generate_that_crosses_a_sliding_window_does_not_give_up():
    pair = ModelPair(zoo.build("mistral"))
    pair.generate(length=2)
    assert pair.generate(length=2)[0] == 0
    explanation = rt.explain(pair.model)
    assert (list(explanation.captured), explanation.reasons) == ([""], {})


def test_a_single_call_is_not_traced_whatever_its_caller_is_called():
    def generate(model):
        with torch.no_grad():
            return model(**zoo.text(1, 6, False))

    generate(model := rt.accelerate(zoo.build("llama"), compile=True))
    assert rt.explain(model).graphs == 0


def test_later_turns_stay_eager_until_they_have_lost_what_a_trace_costs(monkeypatch):
    warm = _warm_llama()
    monkeypatch.setattr(schedule, "_BREAK_EVEN", 12)
    wrapped = list(captured_forwards(warm.model))
    assert warm.generate(turns=13) == (0, 12)
    assert list(captured_forwards(warm.model)) == wrapped
    assert warm.generate(turns=3) == (1, 0)


def test_long_calls_lose_that_sooner(monkeypatch):
    monkeypatch.setattr(schedule, "_LEAST_GAIN", 0.1)
    plan = schedule.Schedule(types.SimpleNamespace(is_warm=True))
    plan.note_trace(1.0)
    turns = [plan.note_wait(4.0) or plan.take_turn() for _ in range(6)]
    assert turns == [False, False, True] * 2


def test_a_prompt_that_cannot_be_captured_leaves_the_submodules_alone(capsys, monkeypatch):
    monkeypatch.setattr(schedule, "_BREAK_EVEN", 1)
    model = zoo.build("llama")
    model.model.norm.register_forward_pre_hook(lambda _, x: print() if x[0].size(1) > 1 else None)
    pair = ModelPair(model)
    wrapped = list(captured_forwards(model))
    assert [pair.generate() for _ in range(10)] == [(1, 1)] + [(0, 1)] * 9
    assert list(captured_forwards(model)) == wrapped
    assert capsys.readouterr().out == "\n" * 20


@pytest.mark.slow
def test_steps_that_cannot_be_captured_give_their_submodules_a_chance():
    model = zoo.build("llama")
    model.lm_head.register_forward_pre_hook(lambda *_: print())
    pair = ModelPair(model)
    pair.generate()
    before = rt.explain(model).captured["model"]
    assert pair.generate() == (0, TOKENS)
    assert rt.explain(model).captured["model"] - before >= TOKENS - 1
    assert "print" in rt.explain(model).reasons[""]


@pytest.mark.slow
def test_a_mix_of_calls_has_all_its_steps_captured(monkeypatch):
    warm = _warm_llama()
    monkeypatch.setattr("remotetensor.graph.frontends.trace_cache._REST", math.inf)
    kinds = [{"batch": 3}, {"batch": 2, "padded": True}]
    for scale in (None, 0.5, 0.25):  # It stands for an adapter.
        for model in warm.both if scale else ():
            model.model.layers[0].self_attn.scaling = scale
        for kind in [{}] * bool(scale) + kinds:
            assert warm.generate(**kind) == (1, 2)
        for kind in (*kinds, {"num_beams": 2}):
            assert warm.generate(**kind) == (0, 1)
        assert warm.generate(length=1) == (0, 2)
    assert rt.explain(warm.model).reasons == {}

    checked, serves = [], TracedGraph.serves
    warm.generate(batch=3)
    for runner in captured_forwards(warm.model)[""]._cache.runners:
        runner.serves = lambda call, x=runner.source: checked.append(x) or serves(x, call)
    warm.generate(batch=2, padded=True)
    assert len(set(checked[1 - TOKENS :])) == 1


@pytest.mark.slow
def test_an_encoder_waits_like_a_prompt():
    pair = ModelPair(zoo.build("t5"))
    pair.generate()
    assert [pair.generate(batch=2) for _ in range(4)] == [(1, 2)] + [(0, 2)] * 3
    assert rt.explain(pair.model).captured["encoder"] == 1
