"""`rt.explain`: what was captured, and why the rest was not."""

import dataclasses
from collections.abc import Callable

from torch import nn

from remotetensor.model import capture, pipelines
from remotetensor.model.components import components_of


@dataclasses.dataclass
class Explanation:
    graphs: int
    """How many were captured."""
    replays: int
    """The calls that a graph served."""
    reasons: dict[str, str]
    """Why a module runs eagerly, by its name in `named_modules`. The model's own is empty."""
    captured: dict[str, int]
    """The replays of each module that has had some."""
    latest: dict[str, object] = dataclasses.field(repr=False)
    """The graph that each of those last ran. Printing one shows what was fused."""
    single_launches: dict[str, int]
    """On a GPU, how many calls of the graphs that each module keeps ran as one CUDA graph."""
    step_by_step: dict[str, str]
    """Why a module's last graph launched its kernels one at a time there."""
    unfrozen: dict[str, str]
    """Why graphs read a parameter where it is despite `freeze=True`, by its name."""

    def __str__(self) -> str:
        lines = [f"graphs: {self.graphs}, replays: {self.replays}"]
        lines += [f"  {name or 'the model'}: {n} replays" for name, n in self.captured.items()]
        for name, count in self.single_launches.items():
            lines.append(f"  {name or 'the model'} ran as a single launch {count} times")
        for name, reason in self.step_by_step.items():
            lines.append(f"  {name or 'the model'} launches step by step: {reason}")
        lines += [f"  {name or 'the model'} runs eagerly: {x}" for name, x in self.reasons.items()]
        for reason in dict.fromkeys(self.unfrozen.values()):
            first, *rest = (name for name, x in self.unfrozen.items() if x == reason)
            others = f", like {len(rest)} more" if rest else ""
            lines.append(f"  {first} is not frozen{others}: {reason}")
        return "\n".join(lines)


def explain(model: nn.Module | Callable[..., object]) -> Explanation:
    """Reports on the calls so far of a model or a pipeline that has `compile=True`."""
    module = pipelines.as_module(model)
    forwards = capture.captured_forwards(module)
    reasons = {name: forward.reason for name, forward in forwards.items() if forward.reason}
    for name, part in components_of(module).items():
        if not capture.captured_forwards(part):
            reasons[name] = (
                capture.why_not_capturable(part) or "it lacks accelerate's `compile=True`"
            )
    captured = {name: forward.replays for name, forward in forwards.items() if forward.replays}
    graphs = sum(forward.graphs for forward in forwards.values())
    latest: dict[str, object] = {name: x.latest for name, x in forwards.items() if x.latest}
    replayers = {name: x.replayers for name, x in forwards.items() if x.replayers}
    launches = {name: n for name, x in replayers.items() if (n := sum(y.replays for y in x))}
    stepwise = {name: x[0].reason for name, x in replayers.items() if x[0].reason}
    replays = sum(captured.values())
    unfrozen = {
        name: reason
        for freezer in {x.shared.freezer for x in forwards.values()}
        for name, weight in module.named_parameters()
        if (reason := freezer.why_live(weight))
    }
    return Explanation(graphs, replays, reasons, captured, latest, launches, stepwise, unfrozen)
