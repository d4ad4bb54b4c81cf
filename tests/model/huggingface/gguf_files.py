"""Tiny GGUF files of each architecture that transformers knows, in llama.cpp's layouts."""

import dataclasses
import itertools

import gguf
import numpy

WIDTH, HIDDEN, VOCABULARY, EXPERTS = 64, 96, 40, 4

SETTINGS = {
    "block_count": 1,
    "context_length": 1024,
    "embedding_length": WIDTH,
    "feed_forward_length": HIDDEN,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.layer_norm_epsilon": 1e-5,
    "rope.dimension_count": 16,
    "rope.freq_base": 500.0,
}
ROUTING = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": 32}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def norms(*names, size=WIDTH):
    return {f"{name}.weight": (size,) for name in names}


def biased(tensors):
    return tensors | {name.replace(".weight", ".bias"): x[:1] for name, x in tensors.items()}


def attention(prefix="attn", q=WIDTH, kv=32, output="output"):
    shapes = {"q": (q, WIDTH), "k": (kv, WIDTH), "v": (kv, WIDTH), output: (WIDTH, q)}
    return {f"{prefix}_{name}.weight": shape for name, shape in shapes.items()}


def gated(suffix="", *leading, hidden=HIDDEN):
    shapes = {"gate": (hidden, WIDTH), "up": (hidden, WIDTH), "down": (WIDTH, hidden)}
    return {f"ffn_{name}{suffix}.weight": (*leading, *x) for name, x in shapes.items()}


def plain(hidden=HIDDEN):
    return weights(ffn_up=(hidden, WIDTH), ffn_down=(WIDTH, hidden))


def fused(rows=3 * WIDTH):
    return weights(attn_qkv=(rows, WIDTH), attn_output=(WIDTH, WIDTH))


def within(prefix, tensors):
    return {f"{prefix}.{name}": shape for name, shape in tensors.items()}


EMBEDDING, HEAD = weights(token_embd=(VOCABULARY, WIDTH)), weights(output=(VOCABULARY, WIDTH))
NORM, NORMS = norms("output_norm"), norms("attn_norm", "ffn_norm")
QK_NORMS = norms("attn_q_norm", "attn_k_norm", size=16)
LLAMA = attention() | gated() | NORMS
GEMMA = LLAMA | norms("post_attention_norm", "post_ffw_norm")
QKV_BIASES = {"attn_q.bias": (WIDTH,), "attn_k.bias": (32,), "attn_v.bias": (32,)}
ROUTED = gated("_exps", EXPERTS, hidden=32) | weights(ffn_gate_inp=(EXPERTS, WIDTH))
SHARED = gated("_shexp") | norms("ffn_gate_inp_shexp")
GPT = biased(fused() | plain(4 * WIDTH) | NORMS)

BUCKETS = weights(attn_rel_b=(32, 4))
T5 = attention(kv=WIDTH, output="o") | gated() | NORMS | BUCKETS
CROSS = attention("cross_attn", kv=WIDTH, output="o") | norms("cross_attn_norm")
ENCODER = within("enc.blk.0", T5) | norms("enc.output_norm")
DECODER = within("dec.blk.0", T5 | CROSS) | norms("dec.output_norm") | HEAD

MAMBA = {"ssm_a": (128, 8), "ssm_d": (128,)} | norms("attn_norm")
MAMBA |= weights(ssm_in=(256, WIDTH), ssm_x=(48, 128), ssm_out=(WIDTH, 128))
MAMBA |= biased(weights(ssm_conv1d=(128, 4), ssm_dt=(128, 32)))
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 128}

# Two key heads of 16 features, and four value heads of 32.
DELTA = weights(attn_qkv=(192, WIDTH), attn_gate=(128, WIDTH), ssm_out=(WIDTH, 128))
DELTA |= weights(ssm_alpha=(4, WIDTH), ssm_beta=(4, WIDTH), ssm_conv1d=(192, 4), ssm_norm=(32,))
DELTA |= {"ssm_a": (4,), "ssm_dt.bias": (4,)}
GATED_ATTENTION = attention() | weights(attn_q=(2 * WIDTH, WIDTH)) | QK_NORMS
QWEN35_NORMS = norms("attn_norm", "post_attention_norm")
QWEN35 = SSM | {"ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 4}
QWEN35 |= {"full_attention_interval": 2, "rope.dimension_sections": [3, 3, 2, 0]}

CONVOLUTION = within("shortconv", weights(conv=(WIDTH, 3), in_proj=(3 * WIDTH, WIDTH)))
CONVOLUTION |= within("shortconv", weights(out_proj=(WIDTH, WIDTH))) | gated() | NORMS


@dataclasses.dataclass
class Layout:
    layers: list
    others: dict
    settings: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    """For sizes that transformers does not read from a file."""
    architecture: str = ""
    loader: str = "AutoModelForCausalLM"
    unread: dict = dataclasses.field(default_factory=dict)
    """What transformers has to be told, to compute what the file says."""

    def shapes(self):
        layers = (within(f"blk.{at}", layer).items() for at, layer in enumerate(self.layers))
        return EMBEDDING | dict(itertools.chain(*layers)) | self.others


ROPE = {"rope_type": "default", "rope_theta": 500.0}
EPSILON = float(numpy.float32(1e-5))
WHOLE_HEAD = {"rope_parameters": ROPE | {"partial_rotary_factor": 1.0}}
GATED_GELU = {"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu_new"}
GEMMA_4_ROPE = {
    "sliding_attention": ROPE | {"rope_theta": 1e4},
    "full_attention": ROPE | {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}

LAYOUTS = {
    "llama": Layout([LLAMA, LLAMA], NORM | HEAD),
    "mistral": Layout([LLAMA, LLAMA], NORM | HEAD, architecture="llama"),
    "qwen2": Layout([LLAMA | QKV_BIASES], NORM),
    "qwen3": Layout([LLAMA | QK_NORMS], NORM, options={"head_dim": 16}),
    "qwen2moe": Layout(
        [attention() | QKV_BIASES | NORMS | ROUTED | SHARED],
        NORM | HEAD,
        ROUTING,
        {"moe_intermediate_size": 32, "shared_expert_intermediate_size": HIDDEN},
    ),
    "qwen3moe": Layout(
        [attention() | QK_NORMS | NORMS | ROUTED], NORM, ROUTING, {"moe_intermediate_size": 32}
    ),
    "minimax-m2": Layout(
        [
            attention()
            | NORMS
            | ROUTED
            | weights(attn_q_norm=(WIDTH,), attn_k_norm=(32,))
            | {"exp_probs_b.bias": (EXPERTS,)}
        ],
        NORM | HEAD,
        ROUTING | {"feed_forward_length": 32, "expert_gating_func": 2},
    ),
    "gpt-oss": Layout(
        [
            biased(attention() | weights(ffn_gate_inp=(EXPERTS, WIDTH)))
            | gated("_exps", EXPERTS)
            | {f"ffn_{x}_exps.bias": (EXPERTS, HIDDEN) for x in ("gate", "up")}
            | {"ffn_down_exps.bias": (EXPERTS, WIDTH), "attn_sinks.weight": (4,)}
            | QWEN35_NORMS
        ],
        NORM | HEAD,
        ROUTING,
        {"head_dim": 16},
    ),
    "phi3": Layout(
        [fused(2 * WIDTH) | plain() | weights(ffn_up=(2 * HIDDEN, WIDTH)) | NORMS], NORM
    ),
    "falcon": Layout(
        [fused(WIDTH + 32) | plain(4 * WIDTH) | biased(norms("attn_norm"))],
        biased(NORM) | HEAD,
        unread={"layer_norm_epsilon": EPSILON},
    ),
    "bloom": Layout([GPT], biased(NORM | norms("token_embd_norm"))),
    "gpt2": Layout([GPT], biased(NORM) | HEAD | weights(position_embd=(1024, WIDTH))),
    "stablelm": Layout(
        [LLAMA | QKV_BIASES | biased(NORMS)], biased(NORM) | HEAD, unread=WHOLE_HEAD
    ),
    "starcoder2": Layout(
        [biased(attention() | plain() | NORMS)], biased(NORM), unread={"rope_parameters": ROPE}
    ),
    "nemotron": Layout(
        [attention() | plain() | biased(NORMS)], biased(NORM) | HEAD, unread=WHOLE_HEAD
    ),
    "mamba": Layout([MAMBA], NORM, SSM | {"ssm.state_size": 8, "ssm.time_step_rank": 32}),
    "gemma2": Layout([GEMMA], NORM, unread={"query_pre_attn_scalar": 16}),
    "gemma3": Layout([GEMMA | QK_NORMS], NORM, unread={"query_pre_attn_scalar": 16}),
    "gemma4": Layout(
        [GEMMA | QK_NORMS | weights(layer_output_scale=(1,))],
        NORM,
        options={"hidden_size_per_layer_input": 0},
        unread={"rope_parameters": GEMMA_4_ROPE},
    ),
    "t5": Layout([], ENCODER | DECODER, loader="AutoModelForSeq2SeqLM", unread=GATED_GELU),
    "umt5": Layout([], ENCODER | DECODER, architecture="t5", loader="AutoModelForSeq2SeqLM"),
    "t5encoder": Layout([], ENCODER, loader="T5EncoderModel", unread=GATED_GELU),
    "lfm2": Layout(
        [CONVOLUTION, LLAMA | QK_NORMS],
        norms("token_embd_norm"),
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
    ),
    "qwen35": Layout([x | QWEN35_NORMS | gated() for x in (DELTA, GATED_ATTENTION)], NORM, QWEN35),
    "qwen35moe": Layout(
        [x | QWEN35_NORMS | ROUTED | SHARED for x in (DELTA, GATED_ATTENTION)],
        NORM | HEAD,
        QWEN35 | ROUTING | {"expert_shared_feed_forward_length": HIDDEN},
    ),
}


def write(file, name, kinds=("Q4_0", "Q8_0", "Q4_1"), settings=None, shapes=None, **options):
    """Matrices take turns at `kinds`. A shape may be None for no tensor, or an array."""
    layout, random = LAYOUTS[name], numpy.random.default_rng(0)
    architecture = layout.architecture or name
    writer = gguf.GGUFWriter(file, architecture, **options)
    writer.add_name(name)
    own = SETTINGS | {"block_count": len(layout.layers) or 1} | layout.settings | (settings or {})
    for key, value in own.items():
        key = key if key.startswith(("general.", "split.")) else f"{architecture}.{key}"
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_token_list([f"token {number}" for number in range(VOCABULARY)])
    for add in (writer.add_bos_token_id, writer.add_eos_token_id, writer.add_pad_token_id):
        add(1)
    turns = itertools.cycle(gguf.GGMLQuantizationType[kind] for kind in kinds)
    for key, shape in (layout.shapes() | (shapes or {})).items():
        if shape is None:
            continue
        if isinstance(shape, numpy.ndarray):
            writer.add_tensor(key, shape.astype(numpy.float32))
            continue
        values = random.standard_normal(shape, numpy.float32) / 8 + ("norm.weight" in key)
        if key.endswith("ssm_a"):
            values = -numpy.exp(values)
        is_matrix = len(shape) > 1 and shape[-1] % 32 == 0 and key.endswith(".weight")
        kind = next(turns) if is_matrix and "gate_inp" not in key else gguf.GGMLQuantizationType.F32
        writer.add_tensor(key, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
