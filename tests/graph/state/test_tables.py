"""Each way to read state, to write it, and to be declined, alone."""

import pytest

import remotetensor as rt
from graph.state.programs import FIRST_LINE, ModelPair
from graph.state.tables import DECLINED, DECLINED_AT_THE_END, READS, WRITES

FOLLOWED = {
    f"{k}s {name}": x for k, t in (("read", READS), ("write", WRITES)) for name, x in t.items()
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_trace_follows_code_that(name, replays):
    pair = ModelPair([FOLLOWED[name]]).trace()
    pair.call()
    pair.call()
    pair.change(3)
    pair.call()
    assert len(replays) == (2 if "error" in name else 3)


@pytest.mark.parametrize(
    "name", ["exact class", "name of a size's class", "unchanged input", "unchanged result"]
)
def test_code_cannot_tell_that_sizes_are_symbolic(name, replays):
    pair = ModelPair([READS[name]]).trace()
    pair.call(rows=3)
    assert replays


@pytest.mark.parametrize("name", DECLINED)
def test_a_trace_names_the_line_that_it_cannot_follow(name):
    program, cause = DECLINED[name]
    with pytest.raises(rt.GraphError) as caught:
        ModelPair([program]).trace()
    assert cause in str(caught.value)
    assert str(caught.value).endswith(f"(program.py:{FIRST_LINE})")


@pytest.mark.parametrize("name", DECLINED_AT_THE_END)
def test_a_trace_refuses_what_it_could_not_leave_behind(name):
    program, cause = DECLINED_AT_THE_END[name]
    with pytest.raises(rt.GraphError, match=cause):
        ModelPair([program]).trace()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", DECLINED | DECLINED_AT_THE_END)
def test_a_model_that_is_declined_does_everything_once(name):
    program, cause = (DECLINED | DECLINED_AT_THE_END)[name]
    pair = ModelPair([program]).accelerate()
    pair.call()
    pair.call()
    assert cause in rt.explain(pair.model).reasons[""]
    pair.change(3)
    pair.call()
