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


class CMakeBuild(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        source = Path(__file__).parent.resolve()
        target = Path(self.get_ext_fullpath(extension.name)).resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": target.parent,
            "Python_EXECUTABLE": sys.executable,
            "nanobind_DIR": nanobind.cmake_dir(),
            "RT_PYTHON": "ON",
        }
        for name in ("RT_CUDA", "RT_CUDA_ARCHITECTURES"):
            if value := os.environ.get(name):
                options[name] = value
        # --fresh, because an isolated build's tools are gone by the next one.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", str(source), "-B", self.build_temp]
        configure += [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run(configure + shlex.split(os.environ.get("CMAKE_ARGS", "")), check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)
        # In the checkout, `python -m remotetensor` imports the source, not the installed copy.
        shutil.copy(target, source / "remotetensor" / "backend")


setup(
    ext_modules=[Extension("remotetensor.backend._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
