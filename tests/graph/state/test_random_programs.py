"""Models made of random programs, whose state the caller changes at random."""

import random

import pytest

from graph.state.programs import ModelPair
from graph.state.tables import DECLINED, READS, WRITES

# A graph that has written to a tensor cannot give way to the code when it meets an error.
WRITING = [program for name, program in WRITES.items() if "error" not in name]
# Beside a program that computes names, an iterator counts as read, and the trace is refused.
READING = [program for name, program in READS.items() if name != "idle iterator"]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(x, marks=pytest.mark.slow) for x in range(6, 64))]
)
def test_results_and_state_are_torchs(seed, replays):
    rng = random.Random(seed)
    is_traced, freeze = divmod(seed % 4, 2)
    programs = rng.sample(READING, 3) + rng.sample(WRITING, 2)
    if not is_traced and rng.random() < 0.3:
        programs.append(rng.choice(list(DECLINED.values()))[0])
    rng.shuffle(programs)
    pair = ModelPair(programs, bool(freeze))
    pair.trace() if is_traced else pair.accelerate()
    # A frozen trace does not see writes to a tensor that it only reads.
    changing = [
        index
        for index, program in enumerate(programs)
        if not (is_traced and freeze and any(x in program.change for x in ("_(", ".data")))
    ]
    rows = 2
    for step in range(20):
        if step > 4 and rng.random() < 0.25:
            pair.change(step, rng.choice(changing))
        if step > 4 and rng.random() < 0.15:
            rows = rng.randint(2, 5)
        pair.call(rows)
    assert replays
