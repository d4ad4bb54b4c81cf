"""Print the devices, instruction set, threads and versions."""

import argparse
import platform
from importlib import metadata

import torch

import remotetensor as rt
from remotetensor import backend
from remotetensor.cli.display import print_facts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(options: argparse.Namespace) -> int:
    print_facts(describe_machine())
    return 0


def describe_machine() -> dict[str, str]:
    available = ", ".join(backend.native.instruction_sets())
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.processor() or "unknown"
    return {
        "Devices": ", ".join(rt.devices()),
        **{kind.kind.upper(): text for kind in backend.kinds() if (text := kind.describe())},
        "Processor": f"{cpu} ({platform.machine()})",
        "Instruction set": f"{backend.native.instruction_set()} (this processor runs {available})",
        "Threads": str(torch.get_num_threads()),
        "remotetensor": rt.__version__,
        "torch": torch.__version__,
        "transformers": _installed_version("transformers"),
        "Python": f"{platform.python_version()} on {platform.system()}",
    }


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
