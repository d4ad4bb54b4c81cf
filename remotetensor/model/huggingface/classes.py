"""A checkpoint's config, and the class of model that is built from it."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch

from remotetensor.model.huggingface.repository import Repository

# Options of `from_pretrained` that a config would take for its own attributes.
_NOT_FOR_CONFIG = (
    "dtype",
    "torch_dtype",
    "attn_implementation",
    "quantization_config",
    "fusion_config",
)
# PEFT's, but for those that generate, where the checkpoint's own class may be a multimodal one.
_TASKS = {
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
# Parts that only some classes of an architecture put in its body.
_EXTRAS = {"pooler", "mask_token", "crossattention"}


def resolve(
    repository: Repository,
    model_class: type | None,
    options: dict[str, Any],
    gguf_config: Callable[..., tuple[Any, dict[str, Any]]] | None = None,
) -> tuple[Any, Any, dict[str, Any]]:
    """The class, a config that is the caller's to change, and the options that it did not take."""
    import transformers

    options = dict(options)
    given = options.pop("config", None)
    trusted = bool(options.pop("trust_remote_code", False))
    code_revision = options.pop("code_revision", None)
    kept = {name: options.pop(name) for name in _NOT_FOR_CONFIG if name in options}
    is_concrete = isinstance(model_class, type) and issubclass(
        model_class, transformers.PreTrainedModel
    )
    if not (model_class is None or is_concrete or hasattr(model_class, "from_config")):
        raise TypeError(
            "`model_class` is a transformers model class or an Auto class, such as "
            f"transformers.AutoModel, and not {model_class!r}"
        )
    reader: Any = getattr(model_class, "config_class", None) if is_concrete else None
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
    elif gguf_config and not given:
        config, options = gguf_config(reader, options)
    else:
        remote = {} if reader else {"trust_remote_code": trusted, "code_revision": code_revision}
        config, options = (reader or transformers.AutoConfig).from_pretrained(
            given or repository.name,
            return_unused_kwargs=True,
            **repository.options,
            **remote,
            **options,
        )
        options.pop("name_or_path", None)
    if not is_concrete:
        auto: Any = model_class
        model_class = _remote_class(repository, config, auto, code_revision) if trusted else None
        model_class = model_class or _local_class(repository, config, auto, bool(gguf_config))
    return model_class, _config_for(model_class, config), options | kept


def _remote_class(
    repository: Repository, config: Any, auto: type | None, code_revision: str | None
) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    for auto_name, path in getattr(config, "auto_map", {}).items():
        is_saved_class = str(path).rpartition(".")[2] in (config.architectures or ())
        if auto_name == auto.__name__ if auto else is_saved_class:
            found: Any = get_class_from_dynamic_module(
                path, repository.name, code_revision=code_revision, **repository.options
            )
            found.register_for_auto_class(auto_name)
            return add_generation_mixin_to_remote_model(found)
    return None


def _local_class(repository: Repository, config: Any, auto: Any, is_gguf: bool) -> Any:
    import transformers

    if auto is None and config.architectures:
        name = config.architectures[0]
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return _of_model_type(found, config)
        is_remote = bool(getattr(config, "auto_map", None))
        raise ValueError(
            f"{repository.name} was saved from {name}, which is no model of transformers: give "
            "`model_class`" + ", or `trust_remote_code=True` to run its own code" * is_remote
        )
    if auto is None and is_gguf:  # Those files do not name a class.
        if config.is_encoder_decoder:
            auto = transformers.AutoModelForSeq2SeqLM
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            auto = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        auto = auto or transformers.AutoModel
        return type(auto.from_config(copy.deepcopy(config), trust_remote_code=False))


def _of_model_type(saved: Any, config: Any) -> Any:
    """Auto classes go by `model_type`, and `architectures` may name a relative, such as Llama for
    Mistral, which would compute something else. Then only the head is taken from it."""
    import transformers
    from transformers.models.auto import modeling_auto

    if saved.config_class in (type(config), *config.sub_configs.values()):
        return saved
    for title, names in vars(modeling_auto).items():
        if title.endswith("_MAPPING_NAMES") and "PRETRAINING" not in title:
            name = names.get(config.model_type)
            if isinstance(name, str) and saved.__name__ in names.values():
                return getattr(transformers, name)
    return saved


def lacks_its_head(model: Any, keys: Collection[str], missing: Collection[str]) -> bool:
    """Whether the checkpoint is of the base model, as is that of some embedding models, although
    its config still names the class that they were trained from."""
    prefix = f"{model.base_model_prefix}."
    is_pretraining = type(model).__name__.endswith(("ForMaskedLM", "ForCausalLM", "ForPreTraining"))
    if not is_pretraining or any(key.startswith(prefix) for key in keys):
        return False
    body = set(map(id, model.base_model.parameters()))
    head = [name for name, x in model.named_parameters() if id(x) not in body]
    return bool(head) and all(name in missing for name in head)


def of_adapter(adapter: dict[str, Any]) -> Any:
    """The class that a PEFT adapter was trained on, whose head may not be its base checkpoint's."""
    import transformers

    name = (adapter.get("auto_mapping") or {}).get("base_model_class")
    return getattr(transformers, str(name or _TASKS.get(str(adapter.get("task_type")))), None)


def _config_for(model_class: Any, config: Any) -> Any:
    """A language model takes only its own part of a multimodal checkpoint's."""
    text_class = config.sub_configs.get("text_config")
    if text_class is None or model_class.config_class is not text_class:
        return config
    text = config.get_text_config()
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    return text


def skeleton(model_class: Any, config: Any) -> torch.nn.Module:
    """The model on the meta device, for its names and shapes."""
    with torch.device("meta"):
        return model_class(copy.deepcopy(config))  # type: ignore[no-any-return]


def build(
    model_class: Any, config: Any, tensors: dict[str, Any], name: str, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The model that transformers makes of a state dict, and its report on the keys."""
    from transformers import PreTrainedModel

    load = PreTrainedModel.from_pretrained.__func__  # type: ignore[attr-defined]
    options = options | {"config": config, "state_dict": tensors, "output_loading_info": True}
    return load(_Named(model_class, name), None, **options)  # type: ignore[no-any-return]


class _Named:
    """Stands in for a class. transformers takes a state dict or a name, and not both, but a model
    may find files by its name as it is built, as MMS does its language's adapter."""

    def __init__(self, model_class: Any, name: str) -> None:
        self._class, self._name = model_class, name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._class, attribute)

    def __call__(self, config: Any, *args: Any, **kwargs: Any) -> Any:
        config.name_or_path = self._name
        return self._class(config, *args, **kwargs)


def require_whole(model: Any, missing: Collection[str], checkpoint: object) -> None:
    """Missing weights would be random. Only another class than the saved one may add some."""
    if type(model).__name__ not in (model.config.architectures or ()):
        missing = _in_body(model, missing)
    if missing:
        more = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise ValueError(f"{checkpoint} lacks {min(missing)}{more}, which would be left random")


def require_recognized(model: Any, report: dict[str, Any], checkpoint: object) -> None:
    """Weights that a checkpoint has under other prefixes than transformers expects would be left
    random. It saves some models so itself."""

    def role(name: str) -> tuple[str, ...]:
        parts = name.split(".")
        return *filter(str.isdigit, parts), *parts[-3:]

    unused = {role(key): key for key in sorted(report["unexpected_keys"])}
    for name in sorted(_in_body(model, report["missing_keys"])):
        if key := unused.get(role(name)):
            raise ValueError(
                f"{name} would be left random, since transformers reads {checkpoint}'s as {key}: "
                "give the `model_class` that it is for, or a `key_mapping`"
            )


def _in_body(model: Any, names: Collection[str]) -> list[str]:
    """Those that are neither a head's nor an optional part's."""
    from transformers import PreTrainedModel

    inner = (f"{name}." for name, x in model.named_children() if isinstance(x, PreTrainedModel))
    body = tuple(inner) or ("",)
    return [x for x in names if x.startswith(body) and not _EXTRAS & {*x.split(".")}]
