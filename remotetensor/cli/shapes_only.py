"""Builds a Hugging Face model from its config alone, without memory for its weights."""

import argparse
import os

import torch

from remotetensor.cli.example_inputs import example_inputs
from remotetensor.cli.pretrained import import_transformers
from remotetensor.cli.usage import UsageError, first_line
from remotetensor.cli.workload import Workload


def is_config_alone(name: str | None) -> bool:
    return name is not None and os.path.isdir(name) and os.listdir(name) == ["config.json"]


def load_shapes(options: argparse.Namespace) -> Workload:
    if options.model is None:
        raise UsageError("--no-weights needs a MODEL: a Hugging Face name or folder.")
    transformers = import_transformers()
    try:  # Readers of configs share no error type.
        config = transformers.AutoConfig.from_pretrained(options.model, trust_remote_code=False)
        with torch.device("meta"):
            if saved := getattr(transformers, str((config.architectures or [""])[0]), None):
                model = saved(config)
            elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
                type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
            ):
                model = transformers.AutoModelForCausalLM.from_config(config)
            else:
                model = transformers.AutoModel.from_config(config)
    except Exception as error:
        raise UsageError(
            f"cannot build {options.model!r} from its config.json ({first_line(error)}). Give a "
            "Hugging Face name or folder, of a type that the installed transformers has built in."
        ) from error
    return Workload(model.eval(), example_inputs(model, options.batch or 1, options.length))
