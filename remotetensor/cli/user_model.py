"""The user's own model and inputs, from `file.py:function`."""

import contextlib
import copy
import importlib
import importlib.util
import inspect
import itertools
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import remotetensor as rt
from remotetensor._torch.tensors import tree_map_only
from remotetensor.cli.usage import UsageError
from remotetensor.cli.workload import Inputs, Positional, Workload, convert_floats
from remotetensor.model.calibration.examples import parameters_of, positional_names
from remotetensor.testing.agreement import plain_tensors

_FORM = re.compile(r"(.+\.py)(?::([^:/]*))?")
_LIBRARIES = [
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    *(Path(package.__file__ or "").parent for package in (rt, torch)),
]


def names_a_function(model: str) -> bool:
    return bool(_FORM.fullmatch(model)) and not Path(model).is_dir()


def user_workload(name: str, dtype: torch.dtype | None) -> Workload:
    """It has been run once in plain torch, so that a failure there is not taken for one of ours."""
    file, function = _FORM.findall(name)[0]
    build = _function(file, function)
    with _theirs(f"{name} failed", file):
        result = build()
    model, given = _model_and_inputs(name, result)
    inputs = tree_map_only(Tensor, _plain, _named(model, given))
    if dtype:
        model, inputs = model.to(dtype), convert_floats(inputs, dtype)
    with _theirs(f"plain torch cannot run the model of {name} on its inputs", file):
        workload = Workload.of(model.eval(), inputs)
        output = workload.run_seeded()
    with _theirs(f"the model of {name} cannot be copied, and a copy is what is accelerated", file):
        copy.deepcopy(workload.model)
    if not list(plain_tensors(output)):
        raise UsageError(
            f"the model of {name} returns a {type(output).__name__} with no tensor to compare. "
            "Return tensors, alone or in tuples, lists, dicts or dataclasses."
        )
    return workload


def _function(file: str, name: str) -> Callable[[], object]:
    if not Path(file).is_file():
        raise UsageError(f"there is no file {file!r}.")
    if not name:
        raise UsageError(
            f"name the function that returns the model and its inputs, as in {file}:build."
        )
    with _theirs(f"importing {file} failed", file):
        module = _import(Path(file).absolute())
    if not callable(function := getattr(module, name, None)):
        found = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        others = f" It has {', '.join(found)}." if found else ""
        raise UsageError(f"{file} has no function {name!r}.{others}")
    return function  # type: ignore[no-any-return]


def _import(file: Path) -> ModuleType:
    """It finds its neighbours as a script does, and its package too if it is in one."""
    packages = list(itertools.takewhile(lambda x: (x / "__init__.py").is_file(), file.parents))
    root = packages[-1].parent if packages else file.parent
    sys.path[:0] = map(str, dict.fromkeys([file.parent, root, Path.cwd()]))
    importlib.invalidate_caches()
    parts = file.relative_to(root).with_suffix("").parts
    if packages and all(part.isidentifier() for part in parts):
        module = importlib.import_module(".".join(parts))
        if file.samefile(module.__file__ or ""):
            return module
    name = file.stem.replace(".", "_")
    while name in sys.modules:  # A `random.py` must not take the place of Python's.
        name += "_"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _theirs(what: str, file: str) -> Iterator[None]:
    """Runs the user's code, with none of our arguments. An error shows only the user's lines."""
    arguments, sys.argv = sys.argv, [file]
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if _is_theirs(x, file)]
        lines = traceback.format_list(frames) + traceback.format_exception_only(error)
        raise UsageError(f"{what}:\n{''.join(lines).rstrip()}") from error
    finally:
        sys.argv = arguments


def _is_theirs(frame: traceback.FrameSummary, file: str) -> bool:
    path = Path(frame.filename)
    is_library = frame.filename.startswith("<") or any(map(path.is_relative_to, _LIBRARIES))
    return path == Path(file).absolute() or not is_library


def _model_and_inputs(name: str, result: object) -> tuple[nn.Module, object]:
    items = result if isinstance(result, tuple | list) else [result]
    if len(items) != 2 or not isinstance(items[0], nn.Module):
        kinds = ", ".join(type(item).__name__ for item in items[:4]) or "nothing"
        raise UsageError(
            f"{name} returned {kinds}. Return a torch.nn.Module and its inputs, as in "
            "`return model, x`, `return model, (x, y)` or `return model, {'x': x}`."
        )
    return items[0], items[1]


def _named(model: nn.Module, given: object) -> Inputs:
    """A dict that names no parameter, or a list, is one argument if `forward` needs only one."""
    names, parameters = positional_names(model), parameters_of(model)
    required = [name for name in names if parameters[name].default is inspect.Parameter.empty]
    if isinstance(given, Mapping) and not (len(required) == 1 and required[0] not in given):
        return dict(given)
    is_several = isinstance(given, tuple) or (isinstance(given, list) and len(required) != 1)
    args: Any = given if is_several else [given]
    return {
        Positional(names[at] if at < len(names) else f"args[{at}]"): value
        for at, value in enumerate(args)
    }


def _plain(tensor: Tensor) -> Tensor:
    return (tensor.to_torch() if isinstance(tensor, rt.RemoteTensor) else tensor).detach()
