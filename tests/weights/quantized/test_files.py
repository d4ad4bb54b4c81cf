"""rt.save and rt.load."""

import json
import os
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
from common import assert_equal, run_script, small_transformer
from torch import nn

import remotetensor as rt
from remotetensor.model import file_format
from remotetensor.weights.quantized.formats import FORMATS
from weights.quantized.support import (
    TOKENS,
    Network,
    assert_near,
    each_format,
    formats,
    network,
    quantized,
)

FIXTURES = Path(__file__).parents[2] / "fixtures"


def on_meta(**options):
    with torch.device("meta"):
        return Network(**options)


@pytest.fixture
def path(tmp_path):
    rt.save(quantized("int4"), path := tmp_path / "model.safetensors")
    return path


def test_version_1_opens_forever():
    """Never write these two files again: a new version gets fixtures of its own."""
    model = rt.load(on_meta(), FIXTURES / "version-1.safetensors")
    expected = safetensors.torch.load_file(FIXTURES / "version-1-expected.safetensors")
    assert_near(model(TOKENS), expected.pop("result"))
    assert_equal({name: model.state_dict()[name] for name in expected}, expected)
    assert list(formats(model).values()) == ["int8", "int4", "int4", "int8"]


def version_2():
    """A model on the meta device for that fixture, and the values that it should get."""
    expected = safetensors.torch.load_file(FIXTURES / "version-2-expected.safetensors")
    model = nn.Module()
    for name in sorted(expected):
        model.register_buffer(name, expected[name].to("meta"), persistent=name != "cache")
    return model, expected


def test_version_2_opens_forever_and_is_what_is_written(tmp_path):
    """Both files were made from docs/file-format.md alone. Never write them again."""
    model, expected = version_2()
    rt.load(model, fixture := FIXTURES / "version-2.safetensors")
    assert_equal({name: getattr(model, name) for name in expected}, expected)
    assert model.tied is model.int4
    assert {getattr(x, "block_format", None) for x in model.buffers()} == {*FORMATS, None}
    rt.save(model, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == fixture.read_bytes()


@pytest.mark.parametrize("format", ["int8", "int4", {"up": "int4"}, None], ids=str)
@pytest.mark.parametrize("target", [on_meta, lambda: network(1), lambda: quantized("int8")])
def test_a_round_trip_is_exact(format, target, tmp_path):
    saved = quantized(format)
    saved.gain += 1
    rt.save(saved, tmp_path / "model")
    model = target()
    assert rt.load(model, str(tmp_path / "model")) is model
    (tmp_path / "model").write_bytes(b"")  # Nothing refers to the file any more.
    assert formats(model) == formats(saved)
    assert model.head.weight is model.embed.weight
    assert all(isinstance(p, rt.RemoteTensor) for p in model.parameters())
    assert_equal(model(TOKENS), saved(TOKENS))
    assert all(p.requires_grad for p in rt.restore(model).parameters())


def test_a_meta_model_takes_the_files_dtype_and_ties_and_a_real_one_keeps_its_own(path):
    for model in (on_meta().bfloat16(), network().bfloat16()):
        was_meta = model.gain.is_meta
        model.head.weight = nn.Parameter(model.head.weight.clone())
        rt.load(model, path)
        assert model(TOKENS).dtype == (torch.float32 if was_meta else torch.bfloat16)
        assert (model.head.weight.packed is model.embed.weight.packed) == was_meta


@each_format
def test_a_transformers_model_loads_without_its_floats(format, tmp_path):
    saved, inputs = small_transformer("llama")
    rt.save(rt.accelerate(saved, weights=format), tmp_path / "model")
    with torch.device("meta"):
        model = type(saved)(saved.config).eval()
    with rt.profile() as profile:
        rt.load(model, tmp_path / "model")
    assert "dequantize" not in profile.native
    assert_equal(model(**inputs).logits, saved(**inputs).logits)


def test_loading_onto_the_npu_and_saving_from_it(path, tmp_path):
    model = rt.load(on_meta(), path, "npu")
    assert {p.remote_device for p in model.parameters()} == {"npu:0"}
    rt.save(model, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("format", ["int8", None])
def test_loading_leaves_a_model_on_its_device(format, path):
    model = rt.load(quantized(format, "npu"), path)
    assert {t.remote_device for t in (*model.parameters(), *model.buffers())} == {"npu:0"}


def test_an_expanded_buffer_is_loaded(path):
    saved, model = quantized(), network(1)
    saved.register_buffer("mask", torch.ones(4).expand(3, 4))
    model.register_buffer("mask", torch.zeros(4).expand(3, 4))
    rt.save(saved, path)
    assert_equal(rt.load(model, path).state_dict(), saved.state_dict())


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        index = json.loads(file.metadata()["remotetensor"])
    entries = safetensors.torch.load(path.read_bytes())
    change(index, entries)
    safetensors.torch.save_file(entries, path, {"remotetensor": json.dumps(index)})


def rewrite_without_checksums(path, change):
    rewrite(path, lambda index, _: [index.pop(x, 0) for x in ("checksums", "index_checksum")])
    rewrite(path, change)


def assert_refused(model, path, complaint):
    before = {name: (p, p.clone()) for name, p in model.named_parameters()}
    with pytest.raises(ValueError, match=complaint) as raised:
        rt.load(model, path)
    assert str(path) in str(raised.value)
    for name, parameter in model.named_parameters():
        assert parameter is before[name][0]
        assert type(parameter) is nn.Parameter
        assert torch.equal(parameter, before[name][1])


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(network(1), path, "truncated")


def test_foreign_files(path):
    safetensors.torch.save_model(network(), path)
    assert_refused(network(1), path, "rt.save did not write it")
    torch.save(network().state_dict(), path)
    assert_refused(network(1), path, "not a safetensors file")
    with pytest.raises(FileNotFoundError):
        rt.load(network(), path.with_name("absent"))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda index, _: index.update(version=3), "version is 3"),
        (lambda index, _: index.pop("ties"), "damaged"),
        (lambda index, _: index.update(quantized=[1]), "damaged"),
        (lambda index, _: index.update(more=1), "list of keys"),
        (lambda index, _: index.update(version=True), "damaged"),
        (lambda index, _: index.update(transient="gain"), "transient is 'gain'"),
        (lambda index, _: index.update(transient=["absent"]), "no transient buffer absent"),
        (lambda index, _: index["quantized"]["up.weight"].update(transposed="no"), "transposed"),
        (lambda index, _: index["quantized"]["up.weight"].update(dtype=[]), "dtype of up.weight"),
        (lambda _, entries: entries.update({"up.weight": torch.ones(1)}), "not torch.uint8"),
        (lambda index, _: index["ties"].update(a="b"), "damaged"),
        (lambda index, _: index["quantized"]["up.weight"].update(format="int2"), "'int2'"),
        (lambda index, _: index["quantized"]["up.weight"].update(shape=[75, 1 << 40]), "damaged"),
        (lambda _, entries: entries.pop("up.weight.offsets"), "up.weight.offsets"),
        (lambda _, entries: entries["up.weight.scales"].fill_(torch.nan), "not finite"),
        (lambda _, entries: entries.pop("norm.bias"), "the file has no norm.bias"),
        (lambda _, entries: entries.update(more=torch.ones(1)), "the model has no more"),
        (lambda _, entries: entries.update(steps=torch.tensor(1.5)), "steps is torch.float32"),
    ],
)
def test_a_damaged_or_mismatched_file_without_checksums(path, change, complaint):
    rewrite_without_checksums(path, change)
    assert_refused(network(1), path, complaint)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda _, entries: entries["embed.weight.codes"].fill_(-128), "code -128"),
        (lambda _, entries: entries.update({"up.weight": torch.ones(1)}), "quantized and not"),
        (
            lambda index, _: index["quantized"]["up.weight"].update(format="int4_f16"),
            "format of up",
        ),
        (lambda index, _: index["quantized"]["up.weight"].update(shape=[1, 75, 40]), "shape of up"),
    ],
)
def test_a_damaged_file_of_version_1(path, change, complaint):
    path.write_bytes((FIXTURES / "version-1.safetensors").read_bytes())
    rewrite_without_checksums(path, change)
    assert_refused(network(1), path, complaint)


def described(name, **changes):
    return lambda index, _: index["quantized"][name].update(changes)


def changed(name, change):
    return lambda _, entries: entries.update({name: change(entries[name]).contiguous()})


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (changed("reordered.order", lambda x: x.clamp(min=1)), "each column once"),
        (changed("reordered.order", lambda x: x - 70), "each column once"),
        (
            changed("reordered_stack.order", lambda x: x[0]),
            r"not torch.int32 of the shape \(2, 40\)",
        ),
        (
            changed("int8_f16.scales", torch.Tensor.bfloat16),
            "is torch.bfloat16 .* not torch.float16",
        ),
        (changed("reordered.zeros", lambda x: x + torch.inf), "zeros is not finite"),
        (described("int4", reordered=True), "has no int4.order"),
        (described("reordered", reordered=False), "the model has no reordered.order"),
        (described("reordered", reordered=1), "`reordered` of reordered"),
        (described("int4_f16", format="int4_f16_zero"), "has no int4_f16.zeros"),
        (described("int4", format="nf4"), "'nf4', which this release"),
        (described("int4", format=["int4"]), "format of int4"),
        (described("stack", shape=[1 << 70, 17, 33]), "stack.scales is .* and not"),
        (described("stack", shape=[0, 17, 33]), "shape of stack"),
        (described("stack", shape=[1, 2, 17, 33]), "shape of stack"),
    ],
)
def test_a_damaged_file_of_version_2(path, change, complaint):
    path.write_bytes((FIXTURES / "version-2.safetensors").read_bytes())
    rewrite_without_checksums(path, change)
    with pytest.raises(ValueError, match=complaint):
        rt.load(version_2()[0], path)


def test_any_flipped_bit_is_refused_or_changes_nothing(path):
    whole, expected = path.read_bytes(), rt.load(network(1), path).state_dict()
    header, chance = 8 + int.from_bytes(whole[:8], "little"), random.Random(0)
    places = chance.sample(range(header), 300) + chance.sample(range(header, len(whole)), 100)
    for place in places:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            state = rt.load(network(1), path).state_dict()
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert place < header
            assert_equal(state, expected)


def test_data_that_was_never_written_names_its_tensor(path):
    rewrite(path, lambda _, entries: entries["up.weight"].zero_())
    assert_refused(network(1), path, "checksum of up.weight does")


@pytest.mark.parametrize(
    "text", ["[" * 100_000, "[]", '{"version": "1"}', '{"version": 1, "version": 1}', "9" * 9000]
)
def test_an_index_that_is_junk(path, text):
    safetensors.torch.save_file({}, path, {"remotetensor": text})
    assert_refused(network(1), path, "index is damaged")


@pytest.mark.parametrize("how", ["load", "checkpoint"])
@pytest.mark.parametrize(
    ("hold", "name"),
    [(lambda x: x, "up.basis is"), (lambda x: {"a": [1, x]}, r"up.basis\['a'\]\[1\] is")],
)
def test_an_attribute_that_no_file_can_fill_is_named(path, how, hold, name):
    rt.save(network(), path)
    model = on_meta()
    model.up.basis = hold(torch.eye(2, device="meta"))

    def fill():
        return rt.load(model, path) if how == "load" else rt.accelerate(model, checkpoint=path)

    with pytest.raises(ValueError, match=f"{name} on the meta device"):
        fill()
    assert model.up.weight.is_meta
    model.up.basis = hold(torch.eye(2))
    assert_near(fill()(TOKENS), network()(TOKENS))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("derive", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_an_attribute_that_a_hook_computes_need_not_be_filled(path, derive):
    model = derive(nn.Linear(4, 4)).eval()
    rt.save(model, path)
    with torch.device("meta"):
        empty = derive(nn.Linear(4, 4)).eval()
    assert_near(rt.load(empty, path)(torch.ones(4)), model(torch.ones(4)))


def test_another_models_file(path):
    assert_refused(network(width=41), path, r"\(50, 40\) in the file, and \(50, 41\) in the model")
    untied = network()
    untied.head.weight = nn.Parameter(torch.ones(50, 40))
    rt.save(untied, path)
    assert_refused(network(), path, "head.weight is tied to embed.weight")


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    before = path.read_bytes()

    def fill_the_disk(draft, _):
        draft.write_bytes(b"half")
        raise OSError("no space left")

    with pytest.raises(ValueError, match="meta device"):
        rt.save(on_meta(), path)
    with pytest.raises(IsADirectoryError, match="name a file"):
        rt.save(network(), path.parent)
    monkeypatch.setattr(file_format, "write", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        rt.save(network(), path)
    assert os.listdir(path.parent) == [path.name]
    assert path.read_bytes() == before


def test_the_file_has_ordinary_permissions(path):
    (other := path.with_name("other")).touch()
    assert path.stat().st_mode == other.stat().st_mode


def test_a_tie_by_memory_is_kept_and_checked(path):
    models = network(1), network(1)
    for model in models:
        model.head.weight = nn.Parameter(model.embed.weight.data)
    assert rt.load(models[0], path).head.weight is models[0].embed.weight
    untied = network()
    untied.head.weight = nn.Parameter(torch.ones(50, 40))
    rt.save(untied, path)
    assert_refused(models[1], path, "head.weight is tied to embed.weight")


@pytest.mark.parametrize("function", [rt.save, rt.load])
def test_swapped_arguments_are_named(function):
    with pytest.raises(TypeError, match="Module, not str"):
        function("model.safetensors", network())


def test_loading_under_a_budget_gives_the_same_model(path):
    loaded = rt.load(on_meta(), path, max_memory=8_000)
    assert any(isinstance(x, rt.OffloadedWeight) for x in loaded.parameters())
    assert_equal(loaded.state_dict(), rt.load(on_meta(), path).state_dict())
    rt.save(loaded, again := path.with_name("again"))
    assert again.read_bytes() == path.read_bytes()


PEAKS = """
    import copy, re, sys, torch, remotetensor as rt

    def resident(key):
        return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10

    def growth(action, *args, **options):
        open("/proc/self/clear_refs", "w").write("5")
        before = resident("VmRSS")
        action(*args, **options)
        return resident("VmHWM") - before

    def layers(count):
        with torch.device("meta"):
            return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, False) for _ in range(count)))

    for count in 1, 64:  # The first round imports all that is needed.
        model = layers(count)
        one = rt.accelerate(torch.nn.Linear(1024, 1024, False), weights="int8")
        for layer in model:
            layer.weight = copy.deepcopy(one.weight)
        peaks = [growth(rt.save, model, sys.argv[1])]
        peaks.append(growth(rt.load, layers(count), sys.argv[1], max_memory="4MiB"))
    print(*peaks)
"""


@pytest.mark.slow
def test_neither_saving_nor_loading_under_a_budget_holds_the_whole_file(tmp_path):
    saving, loading = map(int, run_script(PEAKS, path := tmp_path / "model").split())
    assert max(saving, loading) < path.stat().st_size / 3, (saving, loading)


def test_a_model_that_changes_while_it_is_saved_leaves_the_earlier_file(tmp_path, monkeypatch):
    model, path, encode_header = nn.Linear(4, 4), tmp_path / "model", file_format.encode_header
    rt.save(model, path)
    earlier = path.read_bytes()

    def after_a_step(*args):
        model.bias.detach().add_(1)
        return encode_header(*args)

    monkeypatch.setattr(file_format, "encode_header", after_a_step)
    with pytest.raises(RuntimeError, match="bias: it changed"):
        rt.save(model, path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], earlier)
