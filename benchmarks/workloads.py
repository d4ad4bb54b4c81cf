"""Builds the models and inputs that the suites run."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from remotetensor.cli.example_inputs import example_inputs
from remotetensor.cli.pretrained import import_transformers, load_pretrained
from remotetensor.cli.workload import Inputs, Workload

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

PROMPT = (
    "The lighthouse keeper climbed the stairs every evening at dusk, and from the top he could "
    "see the fishing boats coming home"
)
PROMPT_TOKENS, NEW_TOKENS = 16, 64
STORY = Path(__file__).parent / "data" / "alice.txt"


def pretrained(name: str, batch: int = 1, length: int | None = None) -> Workload:
    model = load_pretrained(name, torch.float32, "AutoModel")
    return Workload(model, example_inputs(model, batch, length))


def with_natural_inputs(name: str, batch: int = 1, length: int | None = None) -> Workload:
    """Random tokens and white noise lack the outliers that make quantizing hard."""
    workload = pretrained(name, batch, length)
    inputs = dict(workload.inputs)
    if "input_ids" in inputs:
        inputs["input_ids"] = _passages(name, *inputs["input_ids"].shape)
    if "pixel_values" in inputs:
        inputs["pixel_values"] = torch.stack([_picture(*x.shape) for x in inputs["pixel_values"]])
    return Workload(workload.model, inputs)


def _passages(model_name: str, count: int, length: int) -> torch.Tensor:
    """Each has the special tokens that the model expects."""
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(model_name)
    encoded = tokenizer(
        STORY.read_text(), truncation=True, max_length=length, return_overflowing_tokens=True
    )
    return torch.tensor(encoded["input_ids"][:count])


def _picture(channels: int, height: int, width: int) -> torch.Tensor:
    """Dead leaves: overlapping discs of all sizes, which have a photograph's edges and spectrum."""
    rows, cols = torch.arange(height)[:, None], torch.arange(width)
    picture = torch.zeros(channels, height, width)
    for y, x, size, shade, *tint in torch.rand(2000, 4 + channels).tolist():
        covered = torch.hypot(rows - y * height, cols - x * width) < 3 / (size + 1e-3) ** 0.5
        color = 1.2 * shade + 0.8 * torch.tensor(tint) - 1
        picture = torch.where(covered, color[:, None, None], picture)
    return nn.functional.avg_pool2d(picture, 3, stride=1, padding=1, count_include_pad=False)


def channels_last(name: str) -> Workload:
    workload = pretrained(name)
    model: Any = workload.model
    pixels = workload.inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
    return Workload(model.to(memory_format=torch.channels_last), {"pixel_values": pixels})


def prefill(name: str, length: int, dtype: torch.dtype) -> Workload:
    """The first step of `generate`: it reads the prompt and scores only the next token."""

    def step(model: nn.Module, inputs: Inputs) -> object:
        with torch.inference_mode():
            return model(**inputs, logits_to_keep=1)

    model = load_pretrained(name, dtype, "AutoModelForCausalLM")
    return Workload(model, example_inputs(model, 1, length), step)


def generation(name: str) -> Workload:
    model = load_pretrained(name, torch.float32, "AutoModelForCausalLM")
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt", truncation=True, max_length=PROMPT_TOKENS)
    return Workload(model, dict(prompt), generate_greedily)


def story_tokens(model_name: str, count: int) -> torch.Tensor:
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(model_name)
    encoded = tokenizer(STORY.read_text(), return_tensors="pt", truncation=True, max_length=count)
    tokens: torch.Tensor = encoded["input_ids"]
    return tokens


def agreeing_tokens(tokens: torch.Tensor, expected: torch.Tensor) -> int:
    """How many new tokens come before the first difference."""
    return int((tokens == expected)[0, PROMPT_TOKENS:].cumprod(0).sum())


def generate_greedily(model: Any, inputs: Inputs) -> object:
    with torch.inference_mode():
        return model.generate(
            **inputs, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
        )


def random_model(model_type: str, **settings: object) -> Any:
    transformers = import_transformers()
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return transformers.AutoModel.from_config(config)


def random_vision_model(model_type: str, **settings: object) -> Workload:
    """A transformers architecture whose activations stay near 1, as a trained model's do.

    With the default initialisation they shrink layer by layer, until the error check compares
    zeros and the timing measures denormals.
    """
    model = random_model(model_type, **settings)
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0  # The statistics become those of the batch below.
            nn.init.ones_(module.bias)  # Half-dead ReLUs would make a random network chaotic.
    with torch.no_grad():
        model.train()(**example_inputs(model, batch=4))
    return Workload(model.eval(), example_inputs(model, batch=1))


def torch_transformer() -> Workload:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "enable_nested_tensor")  # torch's own defaults warn.
        model = nn.Transformer().eval()
    return Workload(model, {"src": torch.randn(64, 2, 512), "tgt": torch.randn(64, 2, 512)})


def torch_encoder() -> Workload:
    """With `batch_first`, in inference, torch runs each layer as one fused call."""
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return Workload(nn.TransformerEncoder(layer, 6).eval(), {"src": torch.randn(2, 64, 512)})


def lstm() -> Workload:
    model = nn.LSTM(256, 512, num_layers=2, batch_first=True).eval()
    return Workload(model, {"input": torch.randn(8, 64, 256)})
