import json
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt
from remotetensor import backend
from remotetensor.cli import main
from remotetensor.cli.timing import median_seconds

QUICK = ["--seconds", "0.01"]
LAYERS = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TEXT = dict(LAYERS, vocab_size=50, max_position_embeddings=24)
VISION = dict(LAYERS, image_size=16, patch_size=8)
SPECIAL_TOKENS = {
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
WHISPER = dict(
    SPECIAL_TOKENS,
    vocab_size=50,
    d_model=16,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    num_mel_bins=8,
    max_source_positions=10,
    max_target_positions=12,
)
WAV2VEC2 = dict(LAYERS, conv_dim=[8, 8], conv_kernel=[4, 2], conv_stride=[2, 2])

# Class name: its config's settings, and the inputs that `bench --batch 2` should make up.
TINY_MODELS = {
    "BertModel": (TEXT, ["input_ids 2x24"]),
    "LlamaForCausalLM": (TEXT, ["input_ids 2x24"]),
    "T5ForConditionalGeneration": (
        {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
        ["input_ids 2x128", "decoder_input_ids 2x128"],
    ),
    "ViTModel": (VISION, ["pixel_values 2x3x16x16"]),
    "ResNetModel": (
        {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
        ["pixel_values 2x3x224x224"],
    ),
    "WhisperModel": (WHISPER, ["input_features 2x8x20", "decoder_input_ids 2x12"]),
    "Wav2Vec2Model": (WAV2VEC2, ["input_values 2x512"]),
    "CLIPModel": (
        {"text_config": TEXT, "vision_config": VISION},
        ["input_ids 2x24", "pixel_values 2x3x16x16"],
    ),
}


@pytest.fixture
def save_model(transformers, tmp_path):
    def save(class_name="BertModel", folder="model"):
        model_class = getattr(transformers, class_name)
        settings, _ = TINY_MODELS[class_name]
        torch.manual_seed(0)
        model_class(model_class.config_class(**settings)).save_pretrained(tmp_path / folder)
        return tmp_path / folder

    return save


def test_info_describes_this_installation(report):
    facts = report("info")
    assert facts["Devices"].split(", ") == list(rt.devices())
    assert facts["Instruction set"].startswith(backend.native.instruction_set())
    assert facts["Threads"] == str(torch.get_num_threads())
    assert facts["remotetensor"] == rt.__version__
    assert facts["torch"] == torch.__version__


@pytest.mark.slow
def test_running_the_module_passes_on_the_exit_status():
    command = [sys.executable, "-m", "remotetensor", "bench", "--device", "abacus"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "abacus" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_builtin_model_runs_natively_without_transformers(report, monkeypatch, dtype):
    monkeypatch.setitem(sys.modules, "transformers", None)
    facts = report("bench", "--batch", 2, "--length", 3, "--dtype", dtype, *QUICK)
    assert facts["Inputs"] == "input_ids 2x3"
    assert facts["Setting"].startswith(dtype)
    assert "agrees with torch" in facts["Relative error"]
    assert "linear 24" in facts["Native calls"]
    assert re.fullmatch(r"\d+\.\d\dx", facts["Speed-up"])


@pytest.mark.parametrize(("weights", "smaller", "most"), [("int8", 3.5, 0.02), ("int4", 4.5, 0.2)])
def test_bench_reports_the_size_and_error_of_quantized_weights(report, weights, smaller, most):
    facts = report("bench", "--length", 2, "--weights", weights, *QUICK)
    assert "agrees with torch on the dequantized weights" in facts["Relative error"]
    assert most / 20 < float(facts["Quantization error"].split(",")[0]) < most
    assert float(re.search(r"([\d.]+)x smaller", facts["Size"])[1]) > smaller
    assert "linear 24" in facts["Native calls"]


@pytest.mark.parametrize(("only_as_timed", "scale"), [(False, 1.02), (True, 1.5)])
def test_wrong_quantized_results_fail_the_command(report, monkeypatch, only_as_timed, scale):
    """The first is less than 8-bit activations could explain."""
    accelerate, probe = rt.accelerate, partial(F.linear, torch.randn(8, 256))
    weight = rt.quantize(torch.randn(256, 256), "int4")
    as_timed = probe(weight)

    def spoil(module, inputs, output):
        is_ours = isinstance(output, rt.RemoteTensor)
        is_wrong = is_ours and (not only_as_timed or torch.equal(probe(weight), as_timed))
        return output * scale if is_wrong else output

    def accelerate_wrongly(model, *args, **options):
        accelerate(model, *args, **options).register_forward_hook(spoil)

    monkeypatch.setattr(rt, "accelerate", accelerate_wrongly)
    facts = report("bench", "--length", 2, "--weights", "int4", *QUICK, status=1)
    assert "DIFFERS" in facts["Relative error"]
    assert (float(facts["Relative error"].split(",")[0]) < 1e-2) == only_as_timed


def test_threads_option_sets_torchs_threads(report, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    assert "threads: 1" in report("bench", "--length", 2, "--threads", 1, *QUICK)["Setting"]


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1.001), ("bfloat16", 1.2)])
def test_wrong_results_fail_the_command(report, monkeypatch, dtype, scale):
    def accelerate_wrongly(model, device, **_):
        model.register_forward_hook(lambda module, inputs, output: output * scale)

    monkeypatch.setattr(rt, "accelerate", accelerate_wrongly)
    facts = report("bench", "--length", 2, "--dtype", dtype, *QUICK, status=1)
    assert "DIFFERS" in facts["Relative error"]


@pytest.mark.parametrize("class_name", TINY_MODELS)
def test_inputs_are_made_up_for_each_kind_of_model(report, save_model, class_name):
    facts = report("bench", save_model(class_name), "--batch", 2, *QUICK)
    _, expected_inputs = TINY_MODELS[class_name]
    assert set(expected_inputs) <= set(facts["Inputs"].split(", "))
    assert facts["Model"].endswith(f"({class_name})")
    assert "agrees with torch" in facts["Relative error"]
    assert facts["Native calls"] != "0"


def test_a_name_that_looks_like_markup_stays_text(report, save_model):
    folder = save_model(folder="[bold]:smile:[/red]")
    assert str(folder) in report("bench", folder, *QUICK)["Model"]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--batch", "0"),
        ("--batch", "1.5"),
        ("--length", "-4"),
        ("--threads", "many"),
        ("--threads", "99999999999"),
        ("--seconds", "nan"),
        ("--seconds", "inf"),
        ("--dtype", "int3"),
    ],
)
def test_bad_option_value_is_named(complaint, option, value):
    message = complaint("bench", option, value)
    assert option in message
    assert value in message


def test_missing_subcommand_points_to_help(complaint):
    assert "--help" in complaint()


def test_wrong_device_is_reported_before_the_model_is_loaded(complaint, tmp_path):
    message = complaint("bench", tmp_path, "--device", "abacus")
    assert "abacus" in message
    assert "cpu" in message


def test_missing_extra_says_how_to_install_it(complaint, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[hf]"' in complaint("bench", "some/model")


@pytest.mark.usefixtures("transformers")
@pytest.mark.parametrize("name", ["nobody/no-such-model", "./no/such/folder", "[/bold]"])
def test_missing_model(complaint, name):
    assert f"cannot find the model {name!r}" in complaint("bench", name)


def test_folder_that_is_no_model(complaint, tmp_path):
    assert "has no config.json" in complaint("bench", tmp_path)


def test_file_given_for_a_folder(complaint, save_model):
    assert "is a file" in complaint("bench", save_model() / "config.json")


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("config.json", "{", "cannot use the config.json"),
        ("config.json", '{"model_type": "abacus"}', "cannot use the config.json"),
        ("model.safetensors", "cut short", "cannot load the weights"),
    ],
)
def test_damaged_model(complaint, save_model, file, content, expected):
    folder = save_model()
    (folder / file).write_text(content)
    assert expected in complaint("bench", folder)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"num_hidden_layers": 2}, "encoder.layer.1.attention.output.LayerNorm.bias is missing"),
        ({"vocab_size": 60}, "word_embeddings.weight is [50, 16] and should be [60, 16]"),
        ({"architectures": ["BertForSequenceClassification"]}, "classifier.weight is missing"),
    ],
)
@pytest.mark.parametrize("command", ["bench", "profile"])
def test_weights_that_would_be_random_are_named(complaint, save_model, command, settings, expected):
    folder = save_model()
    change_config(folder, settings)
    assert expected in complaint(command, folder)


def change_config(folder, settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_a_class_that_transformers_lacks_is_timed_without_its_head(report, save_model):
    change_config(folder := save_model(), {"architectures": ["MyBert"]})
    assert report("bench", folder, *QUICK)["Model"].endswith("(BertModel)")


def test_a_file_of_rt_save_is_not_taken_for_floats(report, save_model):
    folder = save_model()
    rt.save(rt.from_pretrained(folder, weights="int8"), folder / "model.safetensors")
    assert report("bench", folder, *QUICK)["Weights"].startswith("already quantized (int8)")


def test_a_quantized_folder_is_timed_against_its_dequantized_floats(report, save_model, tmp_path):
    model = rt.from_pretrained(save_model("LlamaForCausalLM"), weights="int8")
    rt.save_pretrained(model, tmp_path / "small")
    facts = report("bench", tmp_path / "small", *QUICK)
    assert facts["Weights"] == "already quantized (int8); torch runs their dequantized floats"
    assert "agrees with torch on the dequantized weights" in facts["Relative error"]
    assert float(re.search(r"([\d.]+)x smaller", facts["Size"])[1]) > 1.5
    assert "Quantization error" not in facts


def test_length_beyond_the_models_limit(complaint, save_model):
    assert "at most 24 tokens" in complaint("bench", save_model(), "--length", 25)


def test_inputs_that_torch_rejects_are_not_blamed_on_us(complaint, save_model):
    too_short_for_the_convolutions = ["--length", 1]
    message = complaint("bench", save_model("Wav2Vec2Model"), *too_short_for_the_convolutions)
    assert "plain torch cannot run" in message


def test_contenders_take_turns_and_the_median_ignores_warm_up_and_outliers():
    order = []

    class Scripted:
        def __init__(self, name, durations):
            self.name, self.durations = name, iter(durations)

        def timeit(self, calls):
            order.append(self.name)
            return calls * next(self.durations)

    contenders = [Scripted("a", [90, 1, 50, 2]), Scripted("b", [90, 4, 3, 5])]
    assert median_seconds(contenders, seconds=1e-12) == [2, 4]
    assert "".join(order) == "ab" * 4


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "kernel"), [("--compile", "fused"), ("--freeze", "packed")])
def test_bench_prints_and_times_a_graph(flag, kernel, capsys):
    assert main(["bench", flag, "--length", "8", *QUICK]) == 0
    printed = capsys.readouterr().out
    assert f"{kernel}_linear(" in printed
    assert "agrees with torch" in printed
