import pytest

from remotetensor.model import layerwise


@pytest.fixture
def moments(monkeypatch):
    """What `quantize` was last given for each weight, by name."""
    given, quantize = {}, layerwise.quantize

    def spy(*args, **options):
        given[options["label"]] = options["moments"]
        return quantize(*args, **options)

    monkeypatch.setattr(layerwise, "quantize", spy)
    return given
