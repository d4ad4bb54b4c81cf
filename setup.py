"""Builds the native module with CMake. The package's metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).parent.resolve()
# It outlasts an installation, so that the next one compiles only what has changed.
BUILD = SOURCE / "build" / "native"


def lasting_nanobind() -> Path:
    """pip's copy has a new path in each build, for which all the bindings would compile again."""
    copy = BUILD / f"nanobind-{nanobind.__version__}"
    if not copy.exists():
        partial = copy.with_name("nanobind-partial")
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(Path(nanobind.__file__).parent, partial).rename(copy)
    return copy


class CMakeBuild(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name)).resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": target.parent,
            "Python_EXECUTABLE": sys.executable,
            "nanobind_DIR": lasting_nanobind() / "cmake",
            "RT_PYTHON": "ON",
        }
        for name in ("RT_CUDA", "RT_CUDA_ARCHITECTURES"):
            if value := os.environ.get(name):
                options[name] = value
        # The cache names the last build's settings, and its tools, which pip has since deleted.
        (BUILD / "CMakeCache.txt").unlink(missing_ok=True)
        configure = ["cmake", "-G", "Ninja", "-S", str(SOURCE), "-B", str(BUILD)]
        configure += [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run(configure + shlex.split(os.environ.get("CMAKE_ARGS", "")), check=True)
        subprocess.run(["cmake", "--build", BUILD], check=True)
        # In the checkout, `python -m remotetensor` imports the source, not the installed copy.
        beside_source = SOURCE / "remotetensor" / "backend" / target.name
        beside_source.unlink(missing_ok=True)  # Writing into it would crash a process that uses it.
        shutil.copy(target, beside_source)


setup(
    ext_modules=[Extension("remotetensor.backend._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
