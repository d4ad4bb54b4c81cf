"""`bench` and `profile` on `file.py:function`."""

import sys
import textwrap

import pytest

from remotetensor.cli import main

QUICK = ["--seconds", "0.01"]
HEADER = "import dataclasses, torch\nfrom torch import nn\nimport remotetensor as rt\n"
MODELS = """
@dataclasses.dataclass
class Result:
    scores: torch.Tensor

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)

class Pair(Net):
    def forward(self, x, weights, scale=1):
        return Result(self.layer(x) * weights * scale)

class Batch(Net):
    def forward(self, batch):
        return {"y": [self.layer(batch["x"][0] + batch["x"][1])]}

class Any(Net):
    def forward(self, *args):
        return self.layer(sum(args))

class Images(Net):
    def forward(self, images):
        return [self.layer(x) for x in images]

class Restless(Net):
    calls = 0
    def forward(self, x):
        self.calls += 1
        return self.layer(x.mul_(-1)) + self.calls

x, w = torch.randn(2, 8), torch.randn(4)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in a folder that is not the working one, and forgets its modules later."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(source, name="net.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(HEADER + textwrap.dedent(source))
        return tmp_path / name

    before = set(sys.modules)
    yield write
    for name in sys.modules.keys() - before:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def failure(capsys):
    def run(*arguments):
        assert main([str(argument) for argument in arguments]) == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("result", "inputs"),
    [
        ("nn.Sequential(nn.Linear(8, 4), nn.Dropout()), x", "input 2x8"),
        ("Pair(), (x, w, 2)", "x 2x8, weights 4, scale 2"),
        ("Pair(), [x, w]", "x 2x8, weights 4"),
        ("Pair(), {'weights': w, 'x': x}", "weights 4, x 2x8"),
        ("Batch(), {'x': [x, x]}", "batch (2x8 2x8)"),
        ("Any(), (x, x)", "args[0] 2x8, args[1] 2x8"),
        ("Images(), [x, x[:1]]", "images (2x8 1x8)"),
        ("Restless(), x", "x 2x8"),
        ("rt.accelerate(Images()), [rt.randn(2, 8)]", "images 2x8"),
    ],
)
def test_each_form_of_inputs_is_timed_and_profiled(report, write, capsys, result, inputs):
    name = f"{write(f'{MODELS}def build(): return {result}')}:build"
    facts = report("bench", name, *QUICK)
    assert facts["Inputs"] == inputs
    assert "agrees with torch" in facts["Relative error"]
    assert "linear" in facts["Native calls"]
    assert main(["profile", name, "--device", "npu"]) == 0
    assert "every result is within" in capsys.readouterr().out


@pytest.mark.parametrize(("option", "dtype"), [([], "bfloat16"), (["--dtype=float32"], "float32")])
def test_the_dtype_is_the_functions_unless_one_is_named(report, write, option, dtype):
    file = write(f"{MODELS}def build(): return Batch().bfloat16(), {{'x': [x.bfloat16()] * 2}}")
    assert report("bench", f"{file}:build", *option, *QUICK)["Setting"].startswith(dtype)


def test_the_baseline_is_torch_even_if_the_function_quantized_its_model(report, write):
    file = write("""
        def build():
            return rt.accelerate(nn.Linear(64, 64), weights="int8"), torch.randn(2, 64)
    """)
    facts = report("bench", f"{file}:build", *QUICK)
    assert "already quantized (int8)" in facts["Weights"]
    assert float(facts["Size"].split("(")[1].split("x")[0]) > 3


@pytest.mark.parametrize("statement", ["from sizes", "from .sizes", "from nets.sizes"])
def test_the_file_imports_its_neighbours_and_is_not_run_as_a_script(report, write, statement):
    write("WIDTH = 5", "nets/sizes.py")
    if "." in statement:
        write("", "nets/__init__.py")
    source = f"""
        import argparse
        {statement} import WIDTH
        argparse.ArgumentParser().parse_args()
        def build(): return nn.Linear(WIDTH, 2), torch.ones(WIDTH)
        assert __name__ != "__main__"
    """
    file, random = write(source, "nets/random.py"), sys.modules["random"]
    assert report("bench", f"{file}:build", *QUICK)["Inputs"] == "input 5"
    assert sys.modules["random"] is random


@pytest.mark.parametrize(
    ("source", "line", "error"),
    [
        ("def build(:", 4, "SyntaxError"),
        ("import absent_neighbour", 4, "ModuleNotFoundError"),
        ("raise SystemExit(0)", 4, "SystemExit"),
        ("def build():\n    return 1 / 0", 5, "ZeroDivisionError"),
        (MODELS + "def build(): return Images(), [w]", 28, "shapes cannot be multiplied"),
    ],
    ids=["syntax", "import", "exit", "function", "forward"],
)
def test_an_error_in_the_file_is_shown_at_its_line(failure, write, source, line, error):
    file = write(source)
    message = failure("bench", f"{file}:build")
    assert f'File "{file}", line {line}' in message
    assert error in message
    assert message.count("File ") == message.count(f'File "{file}"')


@pytest.mark.parametrize(
    ("source", "suffix", "expected"),
    [
        ("def make(): pass", ":build", "has no function 'build'. It has make."),
        ("", "", "name the function"),
        ("", ".py:build", "there is no file"),
        ("def build(): return nn.ReLU()", ":build", "returned ReLU. Return a torch.nn.Module and"),
        ("def build(): return torch.ones(1), nn.ReLU()", ":build", "returned Tensor, ReLU"),
        ("def build(): return nn.Identity(), 'text'", ":build", "str with no tensor to compare"),
    ],
)
def test_a_mistake_is_named(complaint, write, source, suffix, expected):
    assert expected in complaint("bench", f"{write(source)}{suffix}")


def test_sizes_are_not_silently_ignored(complaint, write):
    assert "gives its own" in complaint("bench", f"{write('')}:build", "--batch", 4)
