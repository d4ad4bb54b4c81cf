"""remotetensor's pytest fixtures and options. See docs/api.md.

Pytest loads this wherever the package is installed. So that other test runs pay nothing, it stands
outside the package, imports it late, and has no hook that runs with a test.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator

import pytest

_SIMULATION = pytest.StashKey[contextlib.ExitStack]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("remotetensor")
    group.addoption(
        "--rt-device",
        action="append",
        metavar="DEVICE",
        help="run the tests that use rt_device on this device; may be repeated (default: all)",
    )
    group.addoption(
        "--rt-simulate-cuda",
        action="store_true",
        help="collect and run the tests with simulated GPUs, as in rt.testing.simulate_cuda",
    )
    group.addoption("--rt-cuda-devices", type=int, metavar="N", help="how many (default: 1)")
    group.addoption("--rt-cuda-memory", metavar="SIZE", help="of each, such as 8GiB")


def _start_simulation(config: pytest.Config, options: argparse.Namespace) -> None:
    """One lasts for the whole run, since marks and wider fixtures ask for GPUs too."""
    if not getattr(options, "rt_simulate_cuda", False) or _SIMULATION in config.stash:
        return
    from remotetensor import testing

    given = {"devices": options.rt_cuda_devices, "memory": options.rt_cuda_memory}
    config.stash[_SIMULATION] = simulation = contextlib.ExitStack()
    config.add_cleanup(simulation.close)
    try:
        settings = {name: value for name, value in given.items() if value is not None}
        simulation.enter_context(testing.simulate_cuda(**settings))
    except ValueError as error:
        raise pytest.UsageError(f"--rt-simulate-cuda: {error}") from None


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _start_simulation(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    """For when it is a conftest that loads this plugin."""
    _start_simulation(config, config.option)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "rt_device" in metafunc.fixturenames:
        from remotetensor import backend

        chosen = metafunc.config.getoption("rt_device") or backend.devices()
        try:
            names = dict.fromkeys(backend.get_device(name).name for name in chosen)
        except ValueError as error:
            pytest.exit(f"--rt-device: {error}", pytest.ExitCode.USAGE_ERROR)
        metafunc.parametrize("rt_device", list(names), indirect=True)


@pytest.fixture
def rt_device(request: pytest.FixtureRequest) -> str:
    """Runs the test once on each device, and gives its name."""
    return str(request.param)


@pytest.fixture
def rt_no_leaks(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Fails the test if it leaves more device memory allocated than it found."""
    from remotetensor import testing

    # Around the test's body alone: pytest keeps other fixtures' values past their teardown.
    monkeypatch.setattr(request.node, "runtest", testing.no_leaks()(request.node.runtest))


@pytest.fixture
def rt_fail_allocation() -> Iterator[Callable[..., None]]:
    """`rt_fail_allocation(n, device="npu")` makes the nth allocation from then on run out."""
    from remotetensor import testing

    with contextlib.ExitStack() as armed:
        yield lambda nth, device="npu": armed.enter_context(testing.fail_allocation(nth, device))
