"""The manual's code and the examples run and do what they say, and what it points to exists."""

import functools
import io
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import remotetensor as rt
from remotetensor.cli import main

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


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


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def without_measured_times(text):
    """A profile's times, and so the order of its rows, differ from run to run. So do its files."""

    def steady(table):
        lines = re.sub(r"[\d.]+( ms|%)| \(\S+:\d+\)", "", table[0]).splitlines()
        return "".join(sorted(" ".join(line.split()) + "\n" for line in lines))

    return re.sub(r"^ *(measured|own) time .*\n(.* ms.*\n)+", steady, text, flags=re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")])
def test_a_page_prints_what_it_shows(page, python):
    if page == "docs/cuda.md" and "cuda:0" not in rt.devices():
        pytest.skip("needs a GPU")
    printed = python("-c", "\n".join(blocks(page, "python")))
    assert without_measured_times(printed) == without_measured_times("".join(blocks(page, "text")))


def test_the_manuals_tests_pass(python, tmp_path):
    (tmp_path / "test_page.py").write_text("\n".join(blocks("docs/testing.md", "python")))
    printed = python("-m", "pytest", "-p", "pytest_remotetensor", "--rt-device=npu")
    assert " 2 passed" in printed


@pytest.mark.pretrained
def test_the_readme_runs_its_model_natively_and_each_further_line_keeps_its_results(python):
    first, further = blocks("README.md", "python")
    program = [
        first,
        "from remotetensor.testing.agreement import relative_error",
        "torch.set_grad_enabled(False)",
        "expected = transformers.AutoModel.from_pretrained(model.name_or_path)(tokens)[0]",
    ]
    for line in ["", *further.splitlines()]:
        name = line.partition(" = ")[0] if " = " in line else "model"
        program += [line, f"actual = {name}(tokens)[0].cpu().clone()"]
        program += ["print('error', relative_error(actual, expected))"]
        if "weights=" in line:  # The later lines start from the quantized model.
            program += ["expected = actual"]
    printed = python("-c", "\n".join(program))
    assert re.search(r"linear +37 +native", printed)
    errors = map(float, re.findall(r"^error (.*)", printed, re.MULTILINE))
    eager, fused, frozen, int8, offloaded, npu = errors
    assert all(error < 1e-5 for error in (eager, fused, frozen, offloaded)), printed
    assert 1e-3 < int8 < 3e-2
    assert 1e-5 < npu < 3e-3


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


@pytest.mark.parametrize("page", PAGES)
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


def test_the_manual_has_every_public_name_and_no_other():
    used = set(re.findall(r"\brt\.(\w+(?:\.\w+)*)", "".join(map(text_of, PAGES))))
    assert set(rt.__all__) - {name.partition(".")[0] for name in used} == set()
    for name in used:
        functools.reduce(getattr, name.split("."), rt)


def test_the_training_example_reaches_torchs_loss(python):
    printed = python(ROOT / "examples" / "train.py")
    plain, ours = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert plain < 0.1
    assert ours == pytest.approx(plain, rel=0.05)
    assert re.search(r"matmul +1500 +native", printed)


@pytest.mark.pretrained
def test_the_chat_example_answers_and_continues_from_its_cache(monkeypatch, capsys):
    questions = "What is the capital of France?\nAnd of Italy?\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(questions))
    caches, plain_cache = [], pytest.importorskip("transformers").DynamicCache
    monkeypatch.setattr(
        "transformers.DynamicCache", lambda **kw: caches.append(plain_cache(**kw)) or caches[-1]
    )
    chat = runpy.run_path(str(ROOT / "examples" / "chat.py"))
    _, first, second, _ = capsys.readouterr().out.split("> ")
    assert "Paris" in first
    assert "Rome" in second
    assert caches == [chat["cache"]]
    assert rt.explain(chat["model"]).replays > 0


def test_the_porting_example_finds_both_bugs(python):
    printed = python(ROOT / "examples" / "find_porting_bugs.py")
    on_cpu, on_npu, placement, _, culprit = printed.splitlines()
    assert "every result is within" in on_cpu
    assert "linear in mix: not finite" in on_npu
    assert "cuda:0 and cpu! (in mul)" in placement
    assert culprit.endswith("find_porting_bugs.py:21")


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
    eager = column("README.md", "Speed", "`accelerate`, over torch eager")
    speedups = measured("Models", "Speed-up")
    for weights, speedup in measured("Quantized weights", "Speed-up").items():
        speedups[f"SmolLM2-135M generate, {weights} weights"] = speedup
    assert eager == {name: speedups[name] for name in eager}

    peers = functools.partial(measured, "Graphs beside their peers")
    titles = {way: f"`{way}=True`, over the peer" for way in ("compile", "freeze")}
    captured = {way: column("README.md", "Speed", title) for way, title in titles.items()}
    assert captured == {way: peers(f"{way} over the faster peer") for way in captured}

    generation = column("README.md", "Speed", "Over the peer")
    ratios = measured("Generation", "Over the peer") | measured("Generation", "Over CTranslate2")
    assert generation == {name: ratios[name] for name in generation}
    assert len(re.findall(r"\d\.\d+x", text_of("README.md"))) == len(eager) + sum(
        map(len, captured.values())
    ) + len(generation)
