"""The files beside a model's weights that make its folder usable: tokenizer, processor, pooling."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from remotetensor.cli.pretrained import import_transformers, is_gguf
from remotetensor.cli.usage import UsageError, first_line
from remotetensor.model.huggingface.repository import HUB_OPTIONS, Repository

# With none of these, transformers makes up an empty tokenizer.
_TOKENIZER = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
# These are copied, since loading a processor can need packages that quantizing does not.
_COPIED = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_STAGES = "modules.json"  # sentence-transformers' list of those after the model.
_STAGE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")

LOADED_WITH_A_MODEL = (
    *(*_TOKENIZER, *_COPIED, _STAGES, "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.jinja", "adapter_config.json"),
)


@dataclasses.dataclass(frozen=True)
class Companions:
    folder: Path
    names: list[str]
    tokenizer: Any

    def save_pretrained(self, target: Path) -> None:
        shutil.copytree(self.folder, target, dirs_exist_ok=True, copy_function=shutil.copyfile)


def gather(name: str, folder: Path) -> Companions:
    """Into a new folder, whose permissions go with the files."""
    folder.mkdir()
    try:
        if is_gguf(name):
            tokenizer = _gguf_tokenizer(Path(name))
        else:
            repository = Repository(name, HUB_OPTIONS)
            tokenizer = _tokenizer(name) if any(map(repository.find, _TOKENIZER)) else None
            _copy_files(repository, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    except Exception as error:  # Tokenizers' readers share no error type.
        raise UsageError(
            f"cannot read the tokenizer or processor of {name!r} ({first_line(error)})."
        ) from error
    return Companions(folder, sorted(file.name for file in folder.iterdir()), tokenizer)


def _tokenizer(name: str, **options: str) -> Any:
    tokenizers = import_transformers().AutoTokenizer
    return tokenizers.from_pretrained(name, trust_remote_code=False, **options)


def _gguf_tokenizer(file: Path) -> Any:
    try:
        return _tokenizer(str(file.parent), gguf_file=file.name)
    except ValueError:
        import gguf  # Its reader is slow, so it is asked only now whether there is a vocabulary.

        if gguf.GGUFReader(file).get_field("tokenizer.ggml.tokens"):
            raise
        return None


def _copy_files(repository: Repository, folder: Path) -> None:
    names = [*_COPIED, _STAGES]
    if stages := repository.find(_STAGES):
        for path in filter(None, (stage["path"] for stage in json.loads(stages.read_text()))):
            if Path(path).is_absolute() or ".." in Path(path).parts:
                raise ValueError(f"{_STAGES} names {path!r}, which is outside the model")
            names += [f"{path}/{file}" for file in _STAGE_FILES if Path(path).parts]
    for name in names:
        if found := repository.find(name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(found, folder / name)
