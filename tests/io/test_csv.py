import math
import os
import re

import pytest
import torch
from common import randn

import remotetensor as rt
from remotetensor.io import csv_reader

TABLE = [[1.5, -2.0, 300.0], [4.0, 0.25, 6.0]]
DOUBLINGS = [[1, 0.1], [2, 0.2], [4, 0.4]]
NAN = math.nan


@pytest.fixture
def read(tmp_path):
    def read(contents, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return rt.from_csv(path, **options)

    return read


def assert_holds(tensor, rows):
    expected = torch.tensor(rows, dtype=tensor.dtype)
    torch.testing.assert_close(tensor.to_torch(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "text",
    [
        "1.5|-2|300\n4|0.25|6",
        "\ufeff1.5|-2|300\n4|0.25|6\n",
        "\ufeff \n1.5|-2|300\n4|0.25|6\n",
        "x1|x2|x3\n1.5|-2|300\n4|0.25|6\n",
        "2024 results; north, south\n\na|b|c\n(m)|(s)|(kg)\n1.5|-2|300\n4|0.25|6\n",
        "Results||\n||\n1.5|-2|300\n4|0.25|6\n",
        "Results\n1.5|-2|300\n4|0.25|6\n",
        "Results||\nYear|2024|\n||\na|b|c\n1.5|-2|300\n4|0.25|6\n",
        "\n\n1.5|-2|300\n\n  \n4|0.25|6\n\n",
        '"a, b"|"c;\nd"|"e ""f"""\n"1.5"|"-2"|"300"\n"4"|"0.25"|"6"\n',
        " 1.5 | \u22122 | +3E2\n4.| .25| 6\n",
        "a|b|c|\n1.5|-2|300|\n4|0.25|6|\n",
        "|a|b|c\n|1.5|-2|300\n|4|0.25|6\n",
        '"1,5"|-2|300\n4|"0,25"|6\n',
    ],
)
def test_every_spelling_gives_the_same_tensor(read, text, delimiter, newline):
    assert_holds(read(text.replace("|", delimiter).replace("\n", newline)), TABLE)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("7", [[7]]),
        ("height, in m\n1.5\n2\n", [[1.5], [2]]),
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("0,1\n2,3\n", [[0, 1], [2, 3]]),
        ("1,5;2,125\n3;4,0\n", [[1.5, 2.125], [3, 4]]),
        ("1.125;0.125\n", [[1.125, 0.125]]),
        ("1.125\t2.125\n", [[1.125, 2.125]]),
        ("980,1\n1.250,2\n", [[980, 1], [1.25, 2]]),
        ("1980\n1.250\n", [[1980], [1.25]]),
        ("6.02e23,1700000000.0,16777216.5\n", [[6.02e23, 1.7e9, 16777216]]),
        ("3.3\n3.3000000000000003\n", [[3.3], [3.3]]),
        ("0.999999991\n0.999999992\n", [[1], [1]]),
        ("1990,2005\n1987,2011\n", [[1990, 2005], [1987, 2011]]),
        ("0,1,2,3\n4,5,6,7\n", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("0,0,0,0\n4,1,6,7\n", [[0, 0, 0, 0], [4, 1, 6, 7]]),
        ("0,0\n0,1\n1,0\n1,1\n", [[0, 0], [0, 1], [1, 0], [1, 1]]),
        ("1,2\n2,4\n3,6\n", [[1, 2], [2, 4], [3, 6]]),
        ("a,b,c\n1,2\n", [[1, 2]]),
        ("Results\n,1,2\n,3,4\n", [[1, 2], [3, 4]]),
        ('x\n"1,05"\n"2,5"\n', [[1.05], [2.5]]),
        ("nan,-inf\n1,Infinity\n", [[NAN, -math.inf], [1, math.inf]]),
    ],
)
def test_unambiguous_tables(read, text, rows):
    assert_holds(read(text), rows)


# The file, what its message says, an option that it offers, and what that option then gives.
AMBIGUOUS = [
    ("x\n1,5\n2,25\n", r"line 2: \['1', '5'\]", {"decimal": ","}, [[1.5], [2.25]]),
    ("x\n1,5\n2,25\n", r"line 2: \['1', '5'\]", {"delimiter": ","}, [[1, 5], [2, 25]]),
    ("1,5\n2,0625\n", "line 1: .*with commas", {"decimal": ","}, [[1.5], [2.0625]]),
    ("1,5\n2\n3\n", r"line 2: \['2'\]", {"decimal": ","}, [[1.5], [2], [3]]),
    ("x\n1,234.5\n", "line 2: .*'1', '234.5'", {"thousands": ","}, [[1234.5]]),
    ("a,b\n1,5,2,5\n", "line 2: .*with commas", {"delimiter": ","}, [[1, 5, 2, 5]]),
    ("7;1,125\n", "line 1, column 2: .*'1,125'", {"decimal": ","}, [[7, 1.125]]),
    ('7,"1,125"\n', "line 1, column 2: .*'1,125'", {"thousands": ","}, [[7, 1125]]),
    ("7;1.125\n", "line 1, column 2: .*'1.125'", {"thousands": "."}, [[7, 1125]]),
    ("7;1.125\n", "line 1, column 2: .*'1.125'", {"decimal": "."}, [[7, 1.125]]),
    ("0,5;1.125\n", "line 1, column 2: '1.125'", {"thousands": "."}, [[0.5, 1125]]),
    ("7;1 234,5\n", "line 1, column 2: '1 234,5'", {"thousands": " "}, [[7, 1234.5]]),
    ("1,2x\n3,4\n", "line 1, column 2: '2x'", {"skip_lines": 1}, [[3, 4]]),
    ("a,b\n1,oops\n3,4\n", "line 2, column 2: 'oops'", {"skip_lines": 2}, [[3, 4]]),
    ("x\n#DIV/0!\n3\n", "line 2, column 1: '#DIV/0!'", {"skip_lines": 2}, [[3]]),
    ("x\nabout 1.5\n3\n", "line 2, column 1: 'about 1.5'", {"skip_lines": 2}, [[3]]),
    ("O.5\n3\n", "line 1, column 1: 'O.5'", {"skip_lines": 1}, [[3]]),
    ("1;2\n3,4\n5,6\n", "line 1, column 1: '1;2'", {"skip_lines": 1}, [[3, 4], [5, 6]]),
    ("1,\n3,4\n", "line 1, column 2: ''", {"missing": NAN}, [[1, NAN], [3, 4]]),
    ("NA,n/a\n3,4\n", "line 1, column 1: 'NA'", {"missing": NAN}, [[NAN, NAN], [3, 4]]),
    ("a,b\n1,\n3,\n", "line 2, column 2: ''", {"missing": NAN}, [[1, NAN], [3, NAN]]),
    ("2024\n1,2.5\n3,4\n", "line 2: .*not 1 cells wide", {"skip_lines": 1}, [[1, 2.5], [3, 4]]),
    ("2024\na,b\n1,2\n", "line 2: .*'a', 'b'", {"skip_lines": 2}, [[1, 2]]),
    ("0,1\n0.5,2\n", "line 1: .*column numbers", {"skip_lines": 1}, [[0.5, 2]]),
    ("0,1\n0.5,2\n", "line 1: .*column numbers", {"skip_lines": 0}, [[0, 1], [0.5, 2]]),
    ("1,2\n3,4\nTotal,6\n", "line 3, column 1: 'Total'", {"skip_footer": 1}, [[1, 2], [3, 4]]),
    ("1,2\n3,4\n\nSource\nus\n", "line 4: .*'Source'", {"skip_footer": 2}, [[1, 2], [3, 4]]),
    ("1,2\n,\n3,4\n", "line 2, column 1: ''", {"skip_empty_rows": True}, [[1, 2], [3, 4]]),
    ("a,b\n,\n3,4\n", "line 2, column 1: ''", {"missing": NAN}, [[NAN, NAN], [3, 4]]),
    (",\n3,4\n", "line 1, column 1: ''", {"missing": NAN}, [[NAN, NAN], [3, 4]]),
    ('x\n1\n""\n', "line 3, column 1: ''", {"missing": NAN}, [[1], [NAN]]),
    ("16777217\n", "line 1, column 1: '16777217'", {"dtype": torch.int64}, [[16777217]]),
    ("16777217\n", "line 1, column 1: '16777217'", {"dtype": torch.float32}, [[16777216]]),
    ("1700000001.0\n", "line 1, .*become 1700000000", {"dtype": torch.int64}, [[1700000001]]),
    ("1.700000001000e+09\n", "become 1700000000", {"dtype": torch.int64}, [[1700000001]]),
    ("1700000001,5;1\n", "become 1700000000", {"dtype": torch.float64}, [[1700000001.5, 1]]),
    (
        "1,2460000.51\n2,2460000.52\n",
        "line 2, column 2: '2460000.52' would become 2460000.5 ",
        {"dtype": torch.float64},
        [[1, 2460000.51], [2, 2460000.52]],
    ),
    ("1.70000001e12\n1.70000002e12\n", "line 2", {"dtype": torch.float32}, [[1.7e12], [1.7e12]]),
    ("980\t1\n1.250\t2\n", "line 2, .*'1.250'", {"thousands": "."}, [[980, 1], [1250, 2]]),
    ("980\n1.250\n", "line 2, .*'1.250'", {"decimal": "."}, [[980], [1.25]]),
    ("2019,2021\n7,8\n", "line 1: .*years", {"skip_lines": 1}, [[7, 8]]),
    ("2019,2021\n7,8\n", "line 1: .*years", {"skip_lines": 0}, [[2019, 2021], [7, 8]]),
    ("0,1,2,3\n7,1,8,2\n", "line 1: .*evenly", {"skip_lines": 1}, [[7, 1, 8, 2]]),
    ("40;45;50;55\n0,5;1;8;2\n", "line 1: .*evenly", {"skip_lines": 1}, [[0.5, 1, 8, 2]]),
    ("1,.1\n2,.2\n4,.4\n7,.7\n", "line 4: .*totals", {"skip_footer": 1}, DOUBLINGS),
    ("1,.1\n2,.2\n4,.4\n7,.7\n", "line 4: .*totals", {"skip_footer": 0}, [*DOUBLINGS, [7, 0.7]]),
    ("1\n1e39\n", "line 2, column 1: '1e39'", {"dtype": torch.float64}, [[1], [1e39]]),
    ("1e-60\n", "line 1, column 1: '1e-60'", {"dtype": torch.float64}, [[1e-60]]),
    ("°C\n1\n".encode("cp1252"), "'utf-8'", {"encoding": "cp1252"}, [[1]]),
    ("a\tb\n1\t2\n".encode("utf-16"), "'utf-8'", {"encoding": "utf-16"}, [[1, 2]]),
]


@pytest.mark.parametrize(("text", "complaint", "option", "rows"), AMBIGUOUS)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, text, complaint, option, rows):
    with pytest.raises(ValueError, match=rf"table\.csv.*{complaint}") as error:
        read(text)
    [(name, value)] = option.items()
    offered = f"{name}={value!r}".replace("nan", "float('nan')")
    assert offered in str(error.value) or f"{name}= for" in str(error.value)
    assert_holds(read(text, **option), rows)


@pytest.mark.parametrize(
    ("cell", "value"),
    [("1,300.75", 1300.75), ("1.300,75", 1300.75), ("1,300,750", 1300750), ("1\xa0300,5", 1300.5)],
)
def test_a_mark_that_can_only_group_digits_is_not_offered_as_the_decimal_one(read, cell, value):
    with pytest.raises(ValueError, match=re.escape(f"pass thousands={cell[1]!r}") + "$"):
        read(f"7;{cell}\n")
    assert_holds(read(f"7;{cell}\n", thousands=cell[1]), [[7, value]])


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("", {}, "no rows of numbers"),
        ("a,b\n", {}, "no rows of numbers"),
        ("1,2\n", {"skip_footer": 2}, "no rows of numbers"),
        ("1,2\n3,4\n5,6,7\n8,9\n", {}, "line 3: ['5', '6', '7'] is not 2 cells wide"),
        ("a,b\n1,2\n3,4\na,b\n5,6\n", {}, "line 4, column 1: 'a' is not a number"),
        ("name,age\nAda,36\n", {}, "line 2, column 1: 'Ada' is not a number, and no row has only"),
        ("a,b,c\n1,,red\n2,3,blue\n", {}, "line 2, column 3: 'red' is not a number, and no row"),
        ('1,2\n"3,4\n5,6\n', {}, "line 2: unexpected end of data: mend its quotes"),
        ('"a\nb",c\n\n1,2\n3,1_0\n', {}, "line 5, column 2: '1_0' is not a number"),
        ("0.5;2\n1,5;3\n", {}, "line 2, column 1: '1,5'"),
        ("1;12,34\n", {"thousands": ","}, "line 1, column 2: '12,34'"),
        ("1|2\n", {}, "pass delimiter="),
        ("a,b\n1,2\n", {"skip_lines": 0}, "line 1, column 1: 'a'"),
        ("1,2.5\n", {"dtype": torch.int64}, "column 2: '2.5' would become 2 in torch.int64"),
        ("255,256\n", {"dtype": torch.uint8}, "column 2: '256' would become 0 in torch.uint8"),
        ("1,2\n", {"dtype": torch.bool}, "column 2: '2' would become 1 in torch.bool"),
        (
            "1,70000\n",
            {"dtype": torch.float16},
            "column 2: '70000' would become Infinity in torch.float16",
        ),
        ("1e999\n", {"dtype": torch.float64}, "'1e999' would become Infinity in torch.float64"),
        ("1,NA\n", {"dtype": torch.int32, "missing": NAN}, "column 2: 'nan' would become"),
        ("9223372036854775808\n", {"dtype": torch.int64}, "'9223372036854775808' would become"),
        ("-1\n", {"dtype": torch.uint64}, "'-1' would become"),
        ("1\n", {"device": "gpu"}, "there is no device 'gpu'"),
        ("1\n", {"delimiter": "::"}, "delimiter must be one"),
        ("1\n", {"decimal": ",", "thousands": ","}, "differ from thousands"),
        ("1\n", {"skip_footer": -1}, "cannot be negative"),
    ],
)
def test_a_faulty_file_or_option_is_refused(read, text, options, complaint):
    with pytest.raises(ValueError, match=re.escape(complaint)):
        read(text, **options)


def test_the_result_is_a_remote_tensor_of_the_default_dtype(read):
    table = read("1,2\n", device="cpu")
    assert isinstance(table, rt.RemoteTensor)
    assert (table.remote_device, table.dtype) == ("cpu", torch.float32)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.float8_e5m2, torch.bfloat16, torch.float64]
)
def test_dtypes(read, dtype):
    table = read("0,1.0\n1e0,NA\n", dtype=dtype, missing=0)
    assert table.dtype == dtype
    assert_holds(table, [[0, 1], [1, 0]])


def test_integers_keep_every_digit(read):
    limits = [2**63 - 1, -(2**63), 2**53 + 1]
    assert read(";".join(map(str, limits)), dtype=torch.int64).tolist() == [limits]


def test_measurements_in_full_precision_are_rounded(read):
    """Hundreds of them become equal to another, as in any long column."""
    values = 300 + randn(20_000, 1, dtype=torch.float64)
    assert len(values.float().unique()) < 19_900
    assert_holds(read("\n".join(map(repr, values.flatten().tolist()))), values.tolist())


def test_columns_aligned_with_spaces(read):
    assert_holds(read("a    b    c\n1.5  -2   300\n  4  0.25 6\n", delimiter=" "), TABLE)


def test_a_missing_value_does_not_hide_the_tabs(read):
    assert_holds(read("1,25\t\n5,15\t6,5\n", missing=0), [[1.25, 0], [5.15, 6.5]])


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, b"1,2\n" * 10_000)
    os.close(writing)
    assert rt.from_csv(f"/dev/fd/{reading}").shape == (10_000, 2)
    os.close(reading)


# Longer than the part in which the header and the marks are looked for.
LONG = "12;7\n980;5\n" * 5000


@pytest.mark.parametrize(
    "text", [LONG, "a,b\r\n" + LONG.replace(";", ".125,"), LONG.replace(";", ".5\t")]
)
@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_numpy_reads_a_plain_file(read, monkeypatch, text, dtype):
    monkeypatch.delattr(csv_reader, "_parse")
    assert read(text, dtype=dtype).shape == (10_000, 2)


@pytest.mark.parametrize("delimiter", ";\t")
@pytest.mark.parametrize("cell", ["1.000", "1,000", "16777217", "1e-60", "1e999", "NA", "7 # x"])
def test_a_doubt_far_down_a_plain_file_is_found(read, cell, delimiter):
    with pytest.raises(ValueError, match=f"line 10001, column 1: '{cell}'"):
        read(f"{LONG}{cell};1\n".replace(";", delimiter))


def test_a_decimal_comma_far_down_is_found(read):
    assert read(f"{LONG}1,125;0,5\n")[-1].tolist() == [1.125, 0.5]
