"""The checkpoints of tools/write_prequantized_fixtures.py, and changed copies of them."""

import json
import shutil
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import remotetensor as rt

FIXTURES = Path(__file__).parents[3] / "fixtures" / "prequantized"
NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
DOWN = "model.layers.0.mlp.down_proj"


def load(folder, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this checkpoint also asks for rounding")
        return rt.from_pretrained(FIXTURES / folder, **{"dtype": torch.float32} | options)


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def logits(model, name):
    with torch.no_grad():
        return model(torch.tensor([expected(name)["tokens"]])).logits[0, -1].cpu()


def changed(name, tmp_path, tensors=None, settings=None, config=None):
    """Each argument is a function that changes that part of a copy in place."""
    folder = Path(shutil.copytree(FIXTURES / name, tmp_path / name))
    if tensors:
        (file,) = folder.glob("*.safetensors")
        tensors(held := {key: x.clone() for key, x in load_file(file).items()})
        save_file({key: x.contiguous() for key, x in held.items()}, file, {"format": "pt"})
    whole = json.loads((folder / "config.json").read_text())
    if settings:
        settings(whole["quantization_config"])
    if config:
        config(whole)
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


def setting(**values):
    return {"settings": lambda settings: settings.update(values)}


def group(**values):
    """Of compressed-tensors."""
    return {"settings": lambda settings: settings["config_groups"]["group_0"].update(values)}


def weights(**values):
    return {"settings": lambda x: x["config_groups"]["group_0"]["weights"].update(values)}


def mapped(suffix, function):
    """Changes each tensor whose name ends so. None removes it."""

    def change(tensors):
        keys = [key for key in tensors if key.endswith(suffix)]
        assert keys
        for key in keys:
            if (new := function(tensors.pop(key))) is not None:
                tensors[key] = new

    return {"tensors": change}


def without(suffix):
    return mapped(suffix, lambda _: None)
