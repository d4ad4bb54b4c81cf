"""`profile` on the simulated NPU: its options, and the whole of its report."""

import argparse
from collections.abc import Iterable, Mapping

import torch

import remotetensor as rt
from remotetensor.backend import Device
from remotetensor.backend.npu.settings import PRECISIONS
from remotetensor.backend.sizes import format_size, parse_size
from remotetensor.cli import findings, workload_options
from remotetensor.cli.display import format_seconds, make_console, print_facts
from remotetensor.cli.shapes_only import is_config_alone, load_shapes
from remotetensor.cli.usage import UsageError, first_line
from remotetensor.cli.workload import Workload, arguments, stored_formats
from remotetensor.model.npu import cache_argument, estimate_call
from remotetensor.profiler.usage import Cost

# The model runs in a device this large, so that one that does not fit is measured all the same.
_ROOM_FOR_ANY_MODEL = "1024TiB"
_SHOWN = 4

_Timeline = rt.Profile | rt.npu.Estimate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--preset",
        choices=list(rt.npu.PRESETS),
        default="meteor-lake",
        help="the NPU to simulate (default: meteor-lake)",
    )
    parser.add_argument("--memory", default="4GiB", help="the NPU's capacity (default: 4GiB)")
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="float16",
        help="the type that the NPU multiplies in (default: float16)",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--eager",
        action="store_true",
        help="time the NPU call by call, and not as a compiled float16 graph",
    )
    form.add_argument(
        "--no-weights",
        action="store_true",
        help="estimate the NPU's time from the model's config alone, whatever its size",
    )


def run(options: argparse.Namespace, device: Device) -> int:
    """Loads the model, prints the report, and writes the trace that `options.trace` names."""
    try:
        capacity = parse_size(options.memory, "--memory")
    except ValueError as error:
        raise UsageError(str(error)) from error
    is_shapes = options.no_weights or (is_config_alone(options.model) and not options.eager)
    plain = load_shapes(options) if is_shapes else workload_options.load_workload(options)

    with (
        rt.npu.configure(options.preset, memory=_ROOM_FOR_ANY_MODEL, precision=options.precision),
        make_console(stderr=True).status("Running the model"),
    ):
        if is_shapes:
            answers, timeline = _from_shapes(plain, options.weights, capacity)
        else:
            answers, timeline = _from_a_run(plain, options, device, capacity)

    name = f"{device.name}: a simulated {options.preset}, {options.precision} matmuls"
    print_facts(workload_options.describe(options, plain) | {"Device": name} | answers)
    if options.trace:
        findings.write_trace(timeline.export_chrome_trace, options.trace)
    return 0


def _from_a_run(
    plain: Workload, options: argparse.Namespace, device: Device, capacity: int
) -> tuple[dict[str, str], _Timeline]:
    profile, weights, peak = findings.measure(plain, device, options.weights)
    answers = {
        "Does it fit?": findings.fit(weights, peak, capacity),
        "What falls back?": findings.fallbacks(profile),
        "Where does it drift?": findings.drift(plain, device, options.weights),
        "How long?": _eager_time(profile),
    }
    if options.eager:
        return answers, profile
    try:
        estimate = _estimate(plain, options.weights)
    except UsageError as error:
        answers["How long?"] = f"There is {error}\n{answers['How long?']}"
        return answers, profile
    answers["Does it fit?"] += f"\nCompiled, weights take {format_size(estimate.weight_bytes)}."
    answers["How long?"] = (
        f"{_compiled_time(plain, estimate, options.weights)}\n"
        f"  Call by call (--eager): {format_seconds(profile.simulated_seconds)}"
    )
    return answers, estimate


def _from_shapes(
    plain: Workload, weights: str | None, capacity: int
) -> tuple[dict[str, str], _Timeline]:
    estimate = _estimate(plain, weights)
    verdict = "Its weights do" if estimate.weight_bytes <= capacity else "No, its weights do not"
    answers = {
        "Does it fit?": f"{verdict}: compiled, they take {format_size(estimate.weight_bytes)} of "
        f"{format_size(capacity)}.",
        "Where does it drift?": "Not known, nor whether it overflows: no weights were loaded.",
        "How long?": _compiled_time(plain, estimate, weights),
    }
    return answers, estimate


def _stored(plain: Workload) -> torch.nn.Module:
    return plain.model if plain.quantized is None else plain.quantized


def _estimate(plain: Workload, weights: str | None) -> rt.npu.Estimate:
    try:
        return estimate_call(_stored(plain), *arguments(plain.inputs), weights)
    except Exception as error:  # The model's own code may raise anything.
        raise UsageError(f"no estimate of it as a compiled graph: {first_line(error)}.") from error


def _compiled_time(plain: Workload, estimate: rt.npu.Estimate, weights: str | None) -> str:
    lines = [*estimate.caveats(), *estimate.breakdown()]
    if cache_argument(plain.model) and "input_ids" in plain.inputs:
        try:
            batch, context = plain.inputs["input_ids"].shape
            token = rt.npu.estimate_token(_stored(plain), context, batch=batch, weights=weights)
            lines.insert(0, f"Each further token: {format_seconds(token.simulated_seconds)}")
        except Exception as error:  # Its positions may have run out, for one.
            lines.append(f"No estimate for a further token: {first_line(error)}")
    form = weights or " and ".join(stored_formats(_stored(plain))) or "float16"
    headline = (
        f"{format_seconds(estimate.simulated_seconds)}, simulated (not validated on hardware), "
        f"as a compiled {form} graph."
    )
    return "\n  ".join([headline, *lines])


def _eager_time(profile: rt.Profile) -> str:
    def costliest(costs: Mapping[str, Cost], names: Iterable[str], count: int) -> str:
        ranked = sorted(names, key=lambda name: -costs[name].simulated_seconds)[:count]
        shares = (costs[name].simulated_seconds / profile.simulated_seconds for name in ranked)
        return ", ".join(f"{name} {share:.0%}" for name, share in zip(ranked, shares, strict=True))

    names = list(profile.modules)[1:]
    leaves = [name for name in names if not any(other.startswith(f"{name}.") for other in names)]
    return "\n".join(
        [
            f"{format_seconds(profile.simulated_seconds)}, simulated (not validated on hardware), "
            "call by call.",
            f"  {format_size(profile.bytes_to_device)} to the device, "
            f"{format_size(profile.bytes_to_host)} to the host",
            f"  Operations: {costliest(profile.operations, profile.operations, _SHOWN)}",
            f"  Modules: {costliest(profile.modules, leaves, 2)}",
        ]
    )
