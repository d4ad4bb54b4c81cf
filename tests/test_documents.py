"""The manual's code and the examples run and do what they say, and what it points to exists."""

import functools
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from weights.offloaded.support import tiny_llama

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


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")])
def test_a_page_prints_what_it_shows(page, python):
    if page == "docs/cuda.md" and "cuda:0" not in rt.devices():
        pytest.skip("needs a GPU")
    assert python("-c", "\n".join(blocks(page, "python"))) == "".join(blocks(page, "text"))


def test_the_manuals_tests_pass(python, tmp_path):
    (tmp_path / "test_page.py").write_text("\n".join(blocks("docs/testing.md", "python")))
    printed = python("-m", "pytest", "-p", "pytest_remotetensor", "--rt-device=npu")
    assert " 2 passed" in printed


@pytest.mark.pretrained
def test_the_readme_runs_its_model_natively(python):
    first, further = blocks("README.md", "python")
    program = [first, "torch.set_grad_enabled(False)", "expected = model(tokens)[0].to_torch()"]
    for line in further.splitlines():
        result = line.partition(" = ")[0] if " = " in line else "model"
        program += [line, f"assert ({result}(tokens)[0].cpu() - expected).abs().max() < 0.1"]
    assert re.search(r"linear +37 +native", python("-c", "\n".join(program)))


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
def test_the_decoding_example_answers(python):
    assert "The capital of France is Paris" in python(ROOT / "examples" / "decode.py")


def test_the_decoding_example_gives_the_tokens_of_generate_without_a_fallback():
    decoder_class = runpy.run_path(str(ROOT / "examples" / "decode.py"))["Decoder"]
    model, prompts = tiny_llama(), [torch.tensor([[3, 1, 4, 1, 5]]), torch.tensor([[9, 2]])]
    expected = [
        model.generate(prompt, do_sample=False, max_new_tokens=9, eos_token_id=None)
        for prompt in prompts
    ]
    decoder = decoder_class(rt.accelerate(model), longest_text=16)
    with rt.strict():
        actual = [decoder.generate(prompt, 9) for prompt in prompts]
    assert [tokens.tolist() for tokens in actual] == [tokens.tolist() for tokens in expected]


def test_the_porting_example_finds_both_bugs(python):
    on_cpu, on_npu, placement = python(ROOT / "examples" / "find_porting_bugs.py").splitlines()
    assert "every result is within" in on_cpu
    assert "linear in mix: not finite" in on_npu
    assert "npu:0 and cpu! (in mul)" in placement


def test_the_chart_and_the_readme_show_the_performance_pages_figures():
    page = text_of("docs/performance.md")
    models = page.partition("## Models")[2].partition("\n## ")[0]
    speedups = dict(re.findall(r"^\| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+x) \|", models, re.MULTILINE))
    chart = (ROOT / "docs" / "speed.svg").read_text()
    drawn = {name: speedup for name, speedup in speedups.items() if "bfloat16" not in name}
    assert len(drawn) > 10
    assert [text for pair in drawn.items() for text in pair if f">{text}<" not in chart] == []
    headlines = re.findall(r"\d\.\d\dx", text_of("README.md"))
    assert [figure for figure in headlines if figure not in page] == []
