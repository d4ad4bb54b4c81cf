"""What transformers does not read from a GGUF file is applied, or refused by name."""

import math

import pytest
import torch
import transformers
from common import assert_close, assert_equal

import remotetensor as rt

pytest.importorskip("gguf")

from model.huggingface.gguf_files import GEMMA, QK_NORMS, WIDTH, within, write

FREQUENCIES = 500.0 ** -(torch.arange(8) / 8)
UNEVEN, LARGER = torch.linspace(1, 3, 8), torch.linspace(2, 9, 8)


@pytest.fixture
def load(tmp_path):
    def load(name, settings=None, tensors=None, **options):
        shapes = {key: x.numpy() if torch.is_tensor(x) else x for key, x in (tensors or {}).items()}
        file = write(tmp_path / "model.gguf", name, settings=settings, shapes=shapes)
        return rt.from_pretrained(file, **options)

    return load


def rotation(model, position, *layer_type):
    """Each pair's factor, as a complex number."""
    cos, sin = model.model.rotary_emb(torch.ones(1), torch.tensor([[position]]), *layer_type)
    return torch.complex(cos.cpu(), sin.cpu()).flatten().chunk(2)[0]


def assert_rotates(model, position, frequencies, magnitude=1.0, layer_type=()):
    expected = magnitude * torch.exp(1j * position * frequencies)
    assert (rotation(model, position, *layer_type) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("factor", [8.0, 32.0])
def test_llama_3_gets_the_rotation_that_it_was_converted_from(factor, load, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": factor, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    config = transformers.LlamaConfig(
        head_dim=16, max_position_embeddings=1 << 17, rope_scaling=rope
    )
    expected = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
    divisors = 5e5 ** -(torch.arange(8) / 8) / expected
    assert ((divisors > 1.01) & (divisors < factor - 0.01)).any()
    settings = {"rope.freq_base": 5e5, "context_length": 1 << 17}
    model = load("llama", settings, {"rope_freqs.weight": divisors})
    assert model.config.rope_parameters == pytest.approx(rope)
    rt.save_pretrained(model, tmp_path / "saved")
    for each in model, rt.from_pretrained(tmp_path / "saved"):
        assert_close(each.model.rotary_emb.inv_freq, expected, atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "divisors"),
    [
        ("llama", {}, {"rope_freqs.weight": UNEVEN}, UNEVEN),
        ("llama", {"rope.scaling.factor": 2.0}, {"rope_freqs.weight": UNEVEN}, 2 * UNEVEN),
        ("llama", {"rope.scale_linear": 4.0}, {}, 4),
        ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {}, 1),
        ("lfm2", {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, {}, 4),
    ],
)
def test_frequencies_are_divided(name, settings, tensors, divisors, load):
    assert_rotates(load(name, settings, tensors), 900, FREQUENCIES / divisors)


def test_long_contexts_have_their_own_factors_on_part_of_a_head(load):
    settings = {"rope.scaling.original_context_length": 256, "rope.scaling.attn_factor": 1.25}
    tensors = {"rope_factors_short.weight": UNEVEN[:6], "rope_factors_long.weight": LARGER[:6]}
    model = load("phi3", settings | {"rope.dimension_count": 12}, tensors)
    frequencies = 500.0 ** -(torch.arange(6) / 6)
    assert_rotates(model, 255, frequencies / UNEVEN[:6], 1.25)
    assert_rotates(model, 256, frequencies / LARGER[:6], 1.25)


def test_yarn(load):
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 256, "yarn_beta_fast": 8.0}
    model = load("qwen2", {f"rope.scaling.{key}": x for key, x in scaling.items()})
    # In 256 positions, pair 2 is the last to turn 8 times, and pair 5 the first not to turn once.
    slowed = ((torch.arange(8) - 2) / 3).clamp(0, 1)
    assert_rotates(model, 900, FREQUENCIES * (1 - 0.75 * slowed), 1 + 0.1 * math.log(4))


def test_sliding_windows_are_not_scaled(load):
    settings = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0, "block_count": 2}
    settings |= {"rope.freq_base_swa": 50.0, "attention.sliding_window_pattern": 2}
    model = load("gemma3", settings, within("blk.1", GEMMA | QK_NORMS))
    assert model.config.layer_types == ["sliding_attention", "full_attention"]
    assert_rotates(model, 900, FREQUENCIES / 8, layer_type=["full_attention"])
    assert_rotates(model, 900, 50 ** -(torch.arange(8) / 8), layer_type=["sliding_attention"])


def test_gemma_4(load):
    divisors = torch.tensor([1.0] * 4 + [1e30] * 4)
    settings, tensors = {"final_logit_softcapping": 0.125}, {"rope_freqs.weight": divisors}
    model = load("gemma4", settings, tensors, hidden_size_per_layer_input=0)
    assert_rotates(model, 900, FREQUENCIES / divisors, layer_type=["full_attention"])
    assert 0.12 < model(torch.tensor([[2, 3]])).logits.max() <= 0.125


def test_other_settings(load):
    assert load("phi3", {"attention.sliding_window": 3}).config.sliding_window == 3
    assert load("nemotron", {"attention.layer_norm_epsilon": 0.5}).model.norm.eps == 0.5


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "cause"),
    [
        ("llama", {}, {"blk.0.attn_q.bias": (WIDTH,)}, "tensor blk.0.attn_q.bias"),
        ("llama", {}, {"blk.1.rope_freqs.weight": UNEVEN}, "tensor blk.1.rope_freqs"),
        ("lfm2", {}, {"dense_2.weight": (WIDTH, WIDTH)}, "tensor dense_2"),
        ("llama", {}, {"rope_freqs.weight": UNEVEN[:4]}, "rope_freqs.weight does not hold 8"),
        ("llama", {}, {"rope_freqs.weight": UNEVEN - 1}, "rope_freqs.weight does not hold 8"),
        ("phi3", {}, {"rope_factors_long.weight": UNEVEN}, "lacks rope_factors_short"),
        ("llama", {"rope.scaling.type": "yarn"}, {"rope_freqs.weight": UNEVEN}, "with YaRN"),
        ("llama", {"rope.scaling.type": "novel"}, {}, "rope.scaling.type of 'novel'"),
        ("llama", {"rope.scaling.yarn_log_multiplier": 0.5}, {}, "yarn_log_multiplier of 0.5"),
        ("llama", {"rope.novelty": 3}, {}, "rope.novelty of 3"),
        ("qwen2", {"rope.dimension_count": 8}, {}, "rope.dimension_count is 8"),
        ("llama", {"logit_scale": 0.5}, {}, "logit_scale of 0.5"),
        ("mamba", {"ssm.dt_b_c_rms": True}, {}, "ssm.dt_b_c_rms"),
    ],
)
def test_what_cannot_be_applied_is_refused(name, settings, tensors, cause, load):
    with pytest.raises(ValueError, match=f"model.gguf: .*{cause}"):
        load(name, settings, tensors)


def test_what_does_not_reach_the_results_may_stay_unused(load):
    unused = {"blk.2.attn_norm.weight": (WIDTH,), "v.blk.0.ln1.weight": (WIDTH,)}
    unused |= {"rope_freqs.weight": UNEVEN}
    rope = {"rope_type": "default", "rope_theta": 500.0}
    model = load("llama", {"rope.novelty": 3, "logit_scale": 1.0}, unused, rope_parameters=rope)
    tokens = torch.tensor([[2, 3, 4]])
    assert_equal(model(tokens).logits, load("llama")(tokens).logits)
