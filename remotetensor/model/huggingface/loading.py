"""From a model's name to an accelerated model."""

import inspect
import json
import os
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from remotetensor._torch.modes import inference_mode
from remotetensor.backend import get_device
from remotetensor.backend.sizes import parse_size
from remotetensor.model import file_format
from remotetensor.model.accelerate import accelerate
from remotetensor.model.huggingface import classes, registration, saved_weights
from remotetensor.model.huggingface.gguf.checkpoint import GgufCheckpoint
from remotetensor.model.huggingface.placing import device_in, place, streamed
from remotetensor.model.huggingface.prequantized import methods
from remotetensor.model.huggingface.repository import HUB_OPTIONS, Repository
from remotetensor.model.sharding.calibrating import OnUnsharded
from remotetensor.weights.quantized.formats import check_format

_OURS = [*inspect.signature(accelerate).parameters.keys() - {"model", "checkpoint"}]
_SHARDING = ("distributed_config", "tp_plan", "tp_size", "device_mesh")
# While it loads, transformers changes its own methods and torch's default dtype for all threads.
_one_at_a_time = threading.RLock()
_Loaded = tuple[Any, dict[str, Any]]
"""A model, and transformers' report on its keys."""


def from_pretrained(
    name: str | os.PathLike[str], *, model_class: type | None = None, **options: Any
) -> Any:
    """Loads a Hugging Face model, by its name on the Hub or from a folder, and accelerates it.

    It takes `accelerate`'s options and those of transformers' `from_pretrained`, and gives what
    those two calls would, but reads one weight at a time. Weights that are already quantized stay
    as they are. The class is the one that was saved, unless `model_class` names another, such as
    `transformers.AutoModel`. A GGUF file is named by `gguf_file`, or by its path alone.

    Three kinds of checkpoint do pass through memory whole: those of classes with a
    `from_pretrained` of their own, those quantized by a method that is left to transformers, and
    pickles that are compressed or older than torch 1.6.

    In a quantized checkpoint, `weights` rounds only what is float or has the other width. Groups
    that are no multiple of 32, GPTQ's embeddings and the layer after AWQ's scaled activation keep
    their values as floats. Its own rounding of activations is left out, with a warning.
    """
    ours = _accelerate_options(options)
    hub = {key: options.pop(key, usual) for key, usual in HUB_OPTIONS.items()}
    wants_report = options.pop("output_loading_info", False)
    repository = Repository.named(name, hub)
    with inference_mode(False):  # There, torch cannot make a parameter of a deferred tensor.
        with _one_at_a_time:
            model, report = _load(repository, model_class, dict(options))
            if _is_calibrated(ours) and any(options.get(key) for key in _SHARDING):
                alone = {key: value for key, value in options.items() if key not in _SHARDING}
                unsharded = streamed(
                    _load(repository, model_class, alone)[0], ours.get("offload_dir")
                )
                ours["calibration"] = OnUnsharded(unsharded, ours.get("calibration"))
        place(model, ours)
    return (model, report) if wants_report else model


def _is_calibrated(ours: dict[str, Any]) -> bool:
    weights = ours.get("weights")
    formats = weights.values() if isinstance(weights, Mapping) else [weights]
    return "int4" in formats or ours.get("calibration") is not None


def _accelerate_options(options: dict[str, Any]) -> dict[str, Any]:
    """Takes them out. What can be checked is checked before a long download."""
    ours = {key: options.pop(key) for key in _OURS if key in options}
    mapped, folder = device_in(options.pop("device_map", None)), options.pop("offload_folder", None)
    ours = {"device": mapped, "offload_dir": folder} | ours
    get_device(ours["device"])
    if ours.get("max_memory") is not None:
        parse_size(ours["max_memory"], "max_memory")
    if isinstance(ours.get("weights"), str):
        check_format(ours["weights"])
    for key in options.keys() & {"checkpoint", "state_dict"}:
        raise TypeError(f"rt.from_pretrained reads the weights itself, and takes no `{key}`")
    return ours


def _load(repository: Repository, model_class: type | None, options: dict[str, Any]) -> _Loaded:
    """Its weights are deferred."""
    registration.register()
    if gguf_file := options.pop("gguf_file", None):
        return _load_gguf(
            repository, repository.require(os.fspath(gguf_file)), model_class, options
        )
    if repository.name.lower().endswith(".gguf") and not os.path.isdir(repository.name):
        return _load_gguf(repository, Path(repository.name), model_class, options)
    if found := repository.find(saved_weights.ADAPTER_CONFIG):
        return _load_adapter(repository, json.loads(found.read_bytes()), model_class, options)
    return _load_whole(repository, model_class, options)


def _load_adapter(
    repository: Repository,
    adapter: dict[str, Any],
    model_class: type | None,
    options: dict[str, Any],
) -> _Loaded:
    """As in transformers, only a folder can hold its own base model."""
    base, name = repository, adapter.get("base_model_name_or_path")
    is_whole = os.path.isdir(repository.name) and repository.find("config.json")
    if not (is_whole or name == repository.name):
        if not name:
            raise ValueError(f"the adapter in {repository.name} does not name its base model")
        base = Repository.named(name, repository.options | {"revision": "main", "subfolder": ""})
    adapter_name = options.pop("adapter_name", "default")
    adapter_options = repository.options | (options.pop("adapter_kwargs", None) or {})
    model, report = _load_whole(base, model_class or classes.of_adapter(adapter), options)
    if not getattr(model, "peft_config", None):
        model.load_adapter(repository.name, adapter_name, adapter_kwargs=adapter_options)
    return model, report


def _load_gguf(
    repository: Repository, file: Path, model_class: type | None, options: dict[str, Any]
) -> _Loaded:
    if options.get("quantization_config"):
        raise ValueError("a GGUF file runs as it is stored, and takes no `quantization_config`")
    checkpoint = GgufCheckpoint(file)
    cls, config, options = checkpoint.resolve(repository, model_class, options)
    tensors = checkpoint.state_dict(cls, config)
    return classes.build(cls, config, tensors, repository.name, options)


def _load_whole(repository: Repository, model_class: type | None, given: dict[str, Any]) -> _Loaded:
    trusted = bool(given.get("trust_remote_code"))
    cls, config, options = classes.resolve(repository, model_class, given)
    # A change to the config, such as `eos_token_id`, is one to generation too, but not under Auto.
    changed = given.keys() - options.keys() if model_class in (None, cls) else ()
    changes = {key: given[key] for key in changed if hasattr(config, key)}
    if not _quantization_in(config) and _holds_our_file(repository, options):
        config.quantization_config = {"quant_method": saved_weights.METHOD}
    quantization = _quantization_in(config)
    if _is_left_to_transformers(cls, quantization, options):
        _require_known(repository, quantization)
        options |= repository.options | {"trust_remote_code": trusted, "output_loading_info": True}
        return cls.from_pretrained(repository.name, config=config, **options)  # type: ignore[no-any-return]

    files = options.pop("variant", None), options.pop("use_safetensors", None)
    if quantization.get("quant_method") == saved_weights.METHOD:
        model, report = _load_saved(repository, cls, config, options)
    else:
        model, report = _load_checkpoint(repository, cls, config, options, files, not model_class)
    _read_generation_config(repository, model, options.get("generation_config"), trusted, changes)
    return model, report


def _is_left_to_transformers(
    cls: Any, quantization: dict[str, Any], options: dict[str, Any]
) -> bool:
    from transformers import PreTrainedModel

    usual = PreTrainedModel.from_pretrained.__func__  # type: ignore[attr-defined]
    if cls.from_pretrained.__func__ is not usual or options.get("quantization_config"):
        return True
    known = saved_weights.METHOD, *methods.METHODS
    return bool(quantization) and quantization.get("quant_method") not in known


def _load_saved(repository: Repository, cls: Any, config: Any, options: dict[str, Any]) -> _Loaded:
    """From a folder of `rt.save_pretrained`."""
    saved_dtype = _quantization_in(config).get("dtype")
    saved = saved_weights.SavedWeights(repository.require(saved_weights.FILE_NAME))
    model, report = classes.build(cls, config, saved.state_dict(), repository.name, options)
    saved.fill(model, saved.keys_in(model), saved_dtype)
    return model, report


def _load_checkpoint(
    repository: Repository,
    cls: Any,
    config: Any,
    options: dict[str, Any],
    files: tuple[str | None, bool | None],
    is_guess: bool,
) -> _Loaded:
    """`files` are transformers' `variant` and `use_safetensors`. The class may be a guess."""
    quantization = _quantization_in(config)
    tensors, was_quantized = methods.read(repository, cls, config, quantization, *files)
    model, report = classes.build(cls, config, tensors, repository.name, options)
    missing = report["missing_keys"]
    if is_guess and not quantization and classes.lacks_its_head(model, tensors, missing):
        model, report = _load_headless(repository, model, tensors, options)
    if was_quantized:
        # Layers in a layout that we do not know are among them.
        classes.require_whole(model, report["missing_keys"], "this quantized checkpoint")
    classes.require_recognized(model, report, repository.name)
    return model, report


def _load_headless(
    repository: Repository, model: Any, tensors: dict[str, Any], options: dict[str, Any]
) -> _Loaded:
    base = model.base_model
    warnings.warn(
        f"{repository.name} has no weights for the head of its {type(model).__name__}, so it is "
        f"opened as a {type(base).__name__}. Give `model_class` for a new head",
        stacklevel=6,
    )
    return classes.build(type(base), base.config, tensors, repository.name, options)


def _holds_our_file(repository: Repository, options: dict[str, Any]) -> bool:
    """The config may be the user's own, or from before `rt.save` replaced the floats."""
    if options.get("variant") or options.get("use_safetensors") is False:
        return False
    path = repository.find(saved_weights.FILE_NAME)
    return path is not None and file_format.is_ours(path)


def _quantization_in(config: Any) -> dict[str, Any]:
    configs = config, config.get_text_config(decoder=True)
    each = (getattr(x, "quantization_config", None) for x in configs)
    found: Any = next(filter(None, each), {})
    return found if isinstance(found, dict) else found.to_dict()


def _require_known(repository: Repository, quantization: dict[str, Any]) -> None:
    """transformers would skip an unknown method, and leave its layers random."""
    from transformers.quantizers.auto import AutoHfQuantizer

    if quantization and not AutoHfQuantizer.supports_quant_method(quantization):
        raise ValueError(
            f"{repository.name} was quantized by {quantization['quant_method']!r}, which neither "
            "remotetensor nor transformers can load"
        )


def _read_generation_config(
    repository: Repository, model: Any, given: Any, trusted: bool, changes: dict[str, Any]
) -> None:
    """transformers was not given a name by which to find it."""
    if model.can_generate() and hasattr(model, "adjust_generation_fn"):
        model.adjust_generation_fn(
            given,
            False,
            None,
            repository.name,
            **repository.options,
            **changes,
            trust_remote_code=trusted,
        )
