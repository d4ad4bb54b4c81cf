"""Importing remotetensor does not break transformers, whatever its version and its importers."""

import importlib
import importlib.util
import sys
import zipfile

import pytest

from remotetensor.model import imports
from remotetensor.model.huggingface import registration


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Stand-ins for the registry and for our quantizer, in a zip file with one loader for all."""

    def install(quantizer):
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            archive.writestr("the_registry.py", "import the_helper; names = []")
            archive.writestr("the_helper.py", "")
            archive.writestr("the_quantizer.py", quantizer)
        monkeypatch.syspath_prepend(tmp_path / "all.zip")

    monkeypatch.setattr(registration, "_REGISTRY", "the_registry")
    monkeypatch.setattr(registration, "_QUANTIZER", "the_quantizer")
    others = [x for x in sys.meta_path if not isinstance(x, imports._Watcher)]
    monkeypatch.setattr(sys, "meta_path", others)
    yield install
    for name in "the_registry", "the_helper", "the_quantizer":
        sys.modules.pop(name, None)


class Delegating:
    """As the hooks of tracing libraries do."""

    def find_spec(self, name, path, target=None):
        others = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
        return next(filter(None, (x.find_spec(name, path, target) for x in others)), None)


class Legacy:
    def find_module(self, name, path=None):
        return None


@pytest.mark.filterwarnings("ignore::ImportWarning")
@pytest.mark.parametrize("finder", [Delegating, Legacy])
def test_beside_other_finders(finder, library):
    library("from the_registry import names; names.append('ours')")
    sys.meta_path.insert(0, finder())
    for _ in range(2):  # As reloading remotetensor does.
        registration.register_when_imported()
    assert importlib.util.find_spec("the_registry")
    registry = importlib.import_module("the_registry")
    assert registry.names == ["ours"]
    assert registry.__loader__ is sys.modules["the_helper"].__loader__
    assert importlib.reload(registry) is registry


@pytest.mark.parametrize("comes_first", [False, True])
def test_a_transformers_that_is_too_old_still_imports(comes_first, library):
    library("from the_registry import newer_name")
    if comes_first:
        importlib.import_module("the_registry")
    registration.register_when_imported()
    assert importlib.import_module("the_registry").names == []
    with pytest.raises(ImportError, match=r"upgrade transformers.*newer_name"):
        registration.register()
