"""`accelerate`, `restore` and `explain` on the pipelines of transformers and diffusers."""

import copy

import numpy
import pytest
import torch
from common import assert_equal, relative_error

import remotetensor as rt
from remotetensor.model.pipelines import as_module

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
TEXT = dict(LAYERS, vocab_size=50, pad_token_id=0, bos_token_id=1, eos_token_id=2)
TEXTS = ["w5 w9 w4 w30 w8", "w8 w4 w11"]


def make_tokenizer():
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(50)}, unk_token="w3")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="w0", mask_token="w4", model_max_length=8
    )


def make_pipeline(task, class_name, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**TEXT | settings)).eval()
    return transformers.pipeline(task, model=model, tokenizer=make_tokenizer(), device="cpu")


def make_generator():
    return make_pipeline("text-generation", "LlamaForCausalLM")


@pytest.fixture(scope="module")
def original():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=[32],
        layers_per_block=1,
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["UpBlock2D"],
        mid_block_type=None,
        cross_attention_dim=32,
    )
    text = transformers.CLIPTextConfig(**TEXT, max_position_embeddings=8)
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=[32]).eval(),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=make_tokenizer(),
        unet=unet.eval(),
        scheduler=diffusers.DPMSolverMultistepScheduler(steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture
def painter(original):
    return copy.deepcopy(original)


def paint(pipeline, output_type="np"):
    generator = torch.Generator().manual_seed(1)
    options = {"num_inference_steps": 3, "generator": generator, "output_type": output_type}
    return pipeline(TEXTS[0], **options).images[0]


def error_of_picture(ours, theirs):
    return relative_error(*(torch.from_numpy(paint(x)) for x in (ours, theirs)))


def formats(model):
    return {name: getattr(x, "format", None) for name, x in model.named_parameters()}


def values(model):
    return dict(rt.restore(copy.deepcopy(model)).state_dict())


def is_plain(pipeline):
    return {type(x) for x in as_module(pipeline).parameters()} == {torch.nn.Parameter}


@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 1e-4), ("npu", 2e-2)])
@pytest.mark.parametrize(
    ("task", "class_name"),
    [("text-classification", "BertForSequenceClassification"), ("fill-mask", "BertForMaskedLM")],
)
def test_scores_are_those_of_the_plain_pipeline(task, class_name, device, tolerance):
    pipeline = make_pipeline(task, class_name, initializer_range=0.2)
    expected = pipeline("w5 w4 w9", top_k=2)
    assert rt.accelerate(pipeline, device) is pipeline
    with rt.profile() as profile:
        actual = pipeline("w5 w4 w9", top_k=2)
    assert profile.native["linear"] > 6
    assert actual == [x | {"score": pytest.approx(x["score"], rel=tolerance)} for x in expected]
    assert pipeline.device == torch.device("cpu")
    assert rt.restore(pipeline) is pipeline
    assert is_plain(pipeline)
    assert pipeline("w5 w4 w9", top_k=2) == expected


def test_a_pipeline_sends_its_inputs_to_where_the_model_has_gone():
    pipeline = make_generator()
    pipeline.device = torch.device("meta")  # As that of a GPU which the model leaves.
    assert rt.accelerate(pipeline, "cpu").device == torch.device("cpu")


@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 1e-4), ("npu", 2e-2)])
def test_a_picture_is_that_of_the_plain_pipeline(painter, original, device, tolerance):
    assert rt.accelerate(painter, device) is painter
    assert {x.remote_device[:3] for x in as_module(painter).parameters()} == {device}
    assert painter.device == torch.device("cpu")
    with rt.profile() as profile:
        assert error_of_picture(painter, original) < tolerance
    assert profile.native["conv2d"] > 30
    ours, theirs = (numpy.asarray(paint(x, "pil"), int) for x in (painter, original))
    assert abs(ours - theirs).max() <= 1 + 255 * tolerance
    assert is_plain(rt.restore(painter))
    assert (paint(painter) == paint(original)).all()


@pytest.mark.slow
def test_each_component_is_captured_and_explained(painter, original):
    assert set(rt.explain(painter).reasons) == {"vae", "text_encoder", "unet"}
    rt.accelerate(painter, compile=True)
    for _ in range(3):
        assert error_of_picture(painter, original) < 1e-4
    captured = rt.explain(painter).captured
    assert {name.partition(".")[0] for name in captured} == {"vae", "text_encoder", "unet"}
    assert rt.explain(rt.restore(painter)).graphs == 0


@pytest.mark.slow
def test_a_captured_pipeline_generates_the_same_text():
    pipeline, options = make_generator(), {"max_new_tokens": 8, "do_sample": False}
    expected = pipeline(TEXTS[0], **options)
    assert rt.accelerate(pipeline, compile=True)(TEXTS[0], **options) == expected
    assert rt.explain(pipeline).captured["model"] > 3


def test_each_component_is_quantized_as_it_would_be_alone(painter):
    painter.vae.post_quant_conv.requires_grad_(False)  # As a part of the safety checker is.
    unet, text = (
        rt.accelerate(copy.deepcopy(x), weights="int4")
        for x in (painter.unet, painter.text_encoder)
    )
    rt.accelerate(painter, weights={"unet": "int4", "text_encoder": "int4"})
    assert set(formats(painter.text_encoder).values()) == {"int4", "int8", None}
    for ours, alone in ((painter.unet, unet), (painter.text_encoder, text)):
        assert formats(ours) == formats(alone)
        assert_equal(values(ours), values(alone))
    assert set(formats(painter.vae).values()) == {None}


def test_patterns_start_at_a_component_or_inside_one(painter, original):
    rt.accelerate(painter, weights={"*": "int8", "vae": None, "time_embedding.linear_1": None})
    found = formats(as_module(painter))
    assert found["unet.time_embedding.linear_1.weight"] is None
    assert found["unet.time_embedding.linear_2.weight"] == "int8"
    assert set(formats(painter.vae).values()) == {None}
    assert 1e-4 < error_of_picture(painter, original) < 0.1
    with pytest.raises(ValueError, match="'transformer' matches no module"):
        rt.accelerate(painter, weights={"transformer": "int8"})


def test_one_budget_holds_all_components(painter, original):
    painter.text_encoder.requires_grad_(False)  # The others are not therefore being trained.
    sizes = [sum(x.nbytes for x in part.parameters()) for part in (painter.vae, painter.unet)]
    budget = max(sizes) + 50_000  # Any one of them would fit.
    rt.accelerate(painter, "npu", max_memory=budget)
    stay = [x for x in as_module(painter).parameters() if not isinstance(x, rt.OffloadedWeight)]
    assert budget / 2 < sum(x.nbytes for x in stay) <= budget < sum(sizes)
    assert error_of_picture(painter, original) < 2e-2


def test_components_on_the_meta_device_load_from_the_pipelines_folder(painter, original, tmp_path):
    for name in ("unet", "vae"):
        getattr(painter, name).save_pretrained(tmp_path / name)
        getattr(painter, name).to("meta")
    rt.accelerate(painter, checkpoint=tmp_path, max_memory="200KiB")
    assert error_of_picture(painter, original) < 1e-4


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"weights": "int8", "max_memory": "1KiB", "compile": True}, rt.BudgetError),
        ({"weights": "int8", "calibration": [{"prompt": 7}]}, ValueError),
    ],
)
def test_a_failure_leaves_every_component_as_it_was(painter, original, options, error):
    with pytest.raises(error):
        rt.accelerate(painter, **options)
    assert is_plain(painter)
    assert len(rt.explain(painter).reasons) == 3
    assert (paint(painter) == paint(original)).all()


def test_prompts_calibrate_every_component_and_leave_no_trace(painter, original):
    generator = torch.Generator().manual_seed(0)
    state = generator.get_state()
    calls = [{"prompt": x, "num_inference_steps": 2, "generator": generator} for x in TEXTS]
    unfitted = rt.accelerate(copy.deepcopy(painter), weights="int4")
    painter.scheduler.set_timesteps(7)
    rt.accelerate(painter, weights="int4", calibration=calls)
    assert len(painter.scheduler.timesteps) == 7
    assert_equal(generator.get_state(), state)
    for name in ("vae", "text_encoder", "unet"):
        ours, other = (values(getattr(x, name)) for x in (painter, unfitted))
        assert not all(map(torch.equal, ours.values(), other.values()))
    assert error_of_picture(painter, original) < error_of_picture(unfitted, original)


@pytest.mark.parametrize("form", ["text", "keywords", "tokens"])
def test_texts_calibrate_as_their_tokens_would(form):
    ours, alone = (make_pipeline("fill-mask", "BertForMaskedLM") for _ in range(2))
    tokens = [alone.tokenizer(text, return_tensors="pt") for text in TEXTS]
    rt.accelerate(alone.model, weights="int4", calibration=tokens)
    examples = {"text": TEXTS, "keywords": [{"inputs": x} for x in TEXTS], "tokens": tokens}[form]
    rt.accelerate(ours, weights="int4", calibration=iter(examples))
    assert_equal(values(ours.model), values(alone.model))
    assert ours.call_count == 0


def test_calibration_follows_generation_past_its_first_token():
    fitted = []
    for count in (1, 4):
        pipeline = make_pipeline("text-generation", "LlamaForCausalLM", vocab_size=1 << 14)
        call = {"text_inputs": TEXTS[0], "max_new_tokens": count, "do_sample": False}
        rt.accelerate(pipeline, weights={"model.layers": "int4"}, calibration=call)
        fitted.append(values(pipeline.model.model.layers[0].mlp)["up_proj.weight"])
    assert not torch.equal(*fitted)


@pytest.mark.parametrize("function", [rt.accelerate, rt.restore, rt.explain])
def test_any_other_callable_is_refused(function):
    with pytest.raises(TypeError, match=r"pipeline, or a torch\.nn\.Module, not function"):
        function(make_generator)
