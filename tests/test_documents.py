"""The manual's programs do what it says, its figures agree, and what it points to exists."""

import functools
import inspect
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import remotetensor as rt
from remotetensor.cli import main
from remotetensor.testing.agreement import relative_error

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
SOURCES = (".py", ".h", ".cpp", ".cu", ".cuh", ".sh")
CHAT, IN_CI = "docs/guides/chat.md", "docs/guides/device-code-in-ci.md"


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each link within the repository."""
    targets = re.findall(r"]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page))
    here = ROOT / page
    return [((here.parent / path if path else here).resolve(), anchor) for path, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def program(page):
    return "\n".join(blocks(page, "python"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page's program and gives its names. A process each would import torch each time."""

    def run(page):
        file, names = tmp_path / "example.py", {"__name__": "__main__"}
        file.write_text(program(page))
        exec(compile(program(page), file, "exec"), names)
        return names

    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        yield run


def without_measured_times(text):
    """A profile's times, and so the order of its rows, differ from run to run. So do folders."""
    text = re.sub(r"\(\S*(example\.py:\d+)[^)]*\)", r"(\1)", text)

    def steady(table):
        lines = re.sub(r"[\d.]+( ms|%)", "", table[0]).splitlines()
        return "".join(sorted(" ".join(line.split()) + "\n" for line in lines))

    return re.sub(r"^ *(measured|own) time .*\n(.* ms.*\n)+", steady, text, flags=re.MULTILINE)


def programs():
    for page in PAGES[1:]:
        if program(page) and page not in (CHAT, IN_CI):
            downloads = re.search(r'"[\w-]+/[\w.-]+"', program(page))
            marks = [pytest.mark.pretrained if downloads else pytest.mark.slow]
            yield pytest.param(page, marks=[pytest.mark.gpu] if page == "docs/cuda.md" else marks)


@pytest.mark.parametrize("page", list(programs()))
def test_a_page_prints_what_it_shows(page, run, capsys):
    if page == "docs/cuda.md" and "cuda:0" not in rt.devices():
        pytest.skip("needs a GPU")
    run(page)
    printed, shown = capsys.readouterr().out, "".join(blocks(page, "text"))
    assert without_measured_times(printed) == without_measured_times(shown)


@pytest.mark.pretrained
def test_the_chat_answers_and_continues_from_its_cache(run, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("What is the capital of France?\nAnd of Italy?"))
    caches, plain_cache = [], pytest.importorskip("transformers").DynamicCache
    monkeypatch.setattr(
        "transformers.DynamicCache", lambda **kw: caches.append(plain_cache(**kw)) or caches[-1]
    )
    chat = run(CHAT)
    first, second = (x["content"] for x in chat["messages"] if x["role"] == "assistant")
    assert "Paris" in first
    assert "Rome" in second
    assert second in capsys.readouterr().out
    assert caches == [chat["cache"]]
    assert rt.explain(chat["model"]).replays > 0


@pytest.mark.slow
def test_the_tests_of_the_guide_to_ci_pass(tmp_path):
    (tmp_path / "test_model.py").write_text(program(IN_CI))
    (command,) = blocks(IN_CI, "sh")
    done = subprocess.run(
        [sys.executable, "-m", *shlex.split(command), "-p", "pytest_remotetensor"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    assert " 3 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.pretrained
def test_the_readme_runs_its_model_natively_and_each_option_keeps_its_results(run):
    names = run("README.md")
    assert names["profile"].native["linear"] == 37
    load = functools.partial(
        names["transformers"].AutoModel.from_pretrained, names["model"].name_or_path
    )
    bounds = {
        "None": (0, 1e-5),
        "compile=True": (0, 1e-5),
        "freeze=True": (0, 1e-5),
        'weights="int8"': (1e-3, 3e-2),
        'weights="int4"': (3e-2, 0.3),
        'max_memory="64MiB"': (0, 1e-5),
        'device="npu"': (1e-5, 3e-3),
    }
    options = column("README.md", "Which option to choose", "Option").values()
    assert [option.strip("`") for option in options] == list(bounds)
    with torch.no_grad():
        expected = load()(names["tokens"])[0]
        for option, (least, most) in bounds.items():
            model = eval(f"rt.accelerate(model, {option})", {"rt": rt, "model": load()})
            for _ in range(2):  # The second call is captured.
                assert least <= relative_error(model(names["tokens"])[0], expected) < most, option


def commands():
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    found = (re.match(r"(?:python -m )?remotetensor ([^#]*)", line) for line in lines)
    return sorted({match[1].strip() for match in found if match})


@pytest.mark.pretrained
@pytest.mark.parametrize("command", commands())
def test_a_command_succeeds(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    briefly = ["--seconds", "0.1"] if command.startswith("bench") else []
    assert main(shlex.split(command) + briefly) == 0


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def test_every_page_is_linked_to():
    linked = {target for page in PAGES for target, _ in links(page)}
    assert [page for page in PAGES[1:] if (ROOT / page).resolve() not in linked] == []


def test_the_files_that_the_manual_names_exist():
    folders = ["benchmarks", "csrc", "examples", "tests", "tools", Path(rt.__file__).parent]
    files = [*ROOT.iterdir(), *(file for folder in folders for file in (ROOT / folder).rglob("*"))]
    for page in PAGES:
        for name in re.findall(r"`([\w/]+\.(?:py|cpp|h|cu|cuh|sh))`", prose(page)):
            assert any(str(file).endswith(f"/{name}") for file in files), f"{page} names {name}"


def test_the_pages_that_the_code_names_exist():
    folders = [ROOT / "benchmarks", ROOT / "csrc", ROOT / "tools", Path(rt.__file__).parent]
    sources = (x for folder in folders for x in folder.rglob("*") if x.suffix in SOURCES)
    for source in [*ROOT.glob("*.py"), *sources]:
        named = re.findall(r"(?<![\w/])docs/[\w/-]+\.md", source.read_text(encoding="utf-8"))
        assert set(named) <= set(PAGES), source


def resolve(name):
    return functools.reduce(getattr, name.split("."), rt)


def names_in(text):
    return set(re.findall(r"\brt\.(\w+(?:\.\w+)*)", text))


def public_names():
    yield from rt.__all__
    yield from (f"{module}.{x}" for module in ("npu", "testing") for x in resolve(module).__all__)
    functions = inspect.getmembers(rt.functional, inspect.isfunction)
    yield from (f"functional.{name}" for name, _ in functions)
    yield from (f"Graph.{name}" for name in vars(rt.Graph) if not name.startswith("_"))


def test_the_api_page_has_every_public_name_and_the_manual_no_other():
    public = {name for name in public_names() if not inspect.ismodule(resolve(name))}
    assert public - names_in(text_of("docs/api.md")) == set()
    for name in names_in("".join(map(text_of, PAGES))):
        resolve(name)


def test_the_api_page_has_every_parameter_with_its_default():
    shown = dict(re.findall(r"`rt\.([\w.]+)(\([^`]*\))`", text_of("docs/api.md")))
    as_in_torch = {"empty", "zeros", "ones", "full", "arange", "rand", "randn", "tensor"}
    for name in {*public_names(), *shown} - as_in_torch:
        if inspect.isfunction(function := resolve(name)):
            parameters = inspect.signature(function).parameters.values()
            bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
            assert shown.get(name) == str(inspect.Signature(bare)), name


def test_the_names_of_the_first_release_still_exist():
    released = """
        BudgetError FallbackError Graph GraphError MemoryStats OffloadedWeight Profile
        QuantizedWeight RemoteTensor accelerate arange devices empty empty_cache from_csv
        from_dlpack from_numpy full functional.grn functional.normalize_sum implements load
        memory_stats npu.Hardware npu.OPERATIONS_ON_HOST npu.configure npu.device_mode npu.settings
        ones profile quantize rand randn reset_peak_memory restore save strict synchronize tensor
        testing.compare testing.fail_allocation testing.no_leaks trace zeros
    """
    assert set(released.split()) - set(public_names()) == set()


def column(page, heading, title):
    """By row name, from the first table under a heading that has a column of this title."""
    section = text_of(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    for table in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
        header, _, *rows = ([c.strip() for c in x.split("|")[1:-1]] for x in table.splitlines())
        if title in header:
            return {row[0]: cell for row in rows if (cell := row[header.index(title)])}
    raise AssertionError(f"{page} has no column {title!r} under {heading!r}")


measured = functools.partial(column, "docs/performance.md")


def test_the_chart_shows_each_models_speedup_beside_its_name():
    drawn = {
        name: x for name, x in measured("Models", "Speed-up").items() if "bfloat16" not in name
    }
    assert len(drawn) > 10
    texts = "|".join(re.findall(r">([^<>]+)</text>", text_of("docs/speed.svg")))
    assert "|".join(drawn) in texts
    assert "|".join(drawn.values()) in texts


def test_each_figure_in_the_readme_is_the_performance_pages_for_that_row():
    def shown(title):
        return {name: x.rstrip("*") for name, x in column("README.md", "Speed", title).items()}

    graphs = functools.partial(measured, "Graphs beside their peers")
    quantized = measured("Quantized weights", "Speed-up")
    generation = {
        "llama.cpp": measured("Generation", "Over the peer"),
        "CTranslate2": measured("Generation", "Over CTranslate2"),
    }
    figures = {
        "Over torch": measured("Models", "Speed-up")
        | {f"SmolLM2-135M {weights}": x for weights, x in quantized.items()},
        "`compile=True`": graphs("compile over the faster peer")
        | generation["llama.cpp"]
        | generation["CTranslate2"],
        "`freeze=True`": graphs("freeze over the faster peer"),
    }
    for title, expected in figures.items():
        assert shown(title).items() <= expected.items(), title
    count = sum(len(shown(title)) for title in figures)
    assert len(re.findall(r"\d\.\d+x", text_of("README.md"))) == count

    peers = {name: peer for peer, rows in generation.items() for name in rows}
    for name in graphs("torch"):
        times = {
            peer: graphs(peer)[name].removesuffix(" ms") for peer in ("ONNX Runtime", "OpenVINO")
        }
        peers[name] = min(times, key=lambda peer: float(times[peer]))
    assert shown("Best peer").items() <= peers.items()
