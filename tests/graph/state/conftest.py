import enum
import os

import pytest
import torch

from graph.state import programs
from remotetensor.graph.frontends.trace_cache import EAGER, TraceCache


@pytest.fixture(autouse=True)
def _inference_on_fresh_programs():
    with torch.no_grad():
        yield
    programs.unload()
    for name in [x for x in os.environ if x.startswith("program_")]:
        del os.environ[name]
    for name in [x for x in vars(enum) if x.startswith("program_")]:
        delattr(enum, name)


@pytest.fixture
def replays(monkeypatch):
    """Grows by one for each call that a graph has served."""
    served, replay = [], TraceCache.replay

    def counted(cache, runner, call):
        result = replay(cache, runner, call)
        served.extend([] if result is EAGER else [None])
        return result

    monkeypatch.setattr(TraceCache, "replay", counted)
    return served
