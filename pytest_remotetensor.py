"""remotetensor's pytest fixtures. See docs/testing.md.

Pytest loads this wherever the package is installed. So that other test runs pay nothing, it stands
outside the package, imports it late, and has no hook that runs with a test.
"""

import contextlib
from collections.abc import Callable, Iterator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("remotetensor").addoption(
        "--rt-device",
        action="append",
        metavar="DEVICE",
        help="run the tests that use rt_device on this device; may be repeated (default: all)",
    )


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
