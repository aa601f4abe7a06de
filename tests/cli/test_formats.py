"""Parquet, xlsx and ARFF files mean what a CSV file of the same table does."""

import importlib.util
import itertools
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxsmo._util import archive
from jaxsmo.files import data, stored
from jaxsmo.files.reading import Reading

FORMATS = ("csv", "parquet", "xlsx", "arff")


def loans(count=30):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": np.arange(count) + 100,
            "monthly income": rng.lognormal(size=count).round(3),
            "town": rng.choice(["Zürich", "Lyon", "Köln"], count),
            "owner": rng.random(count) < 0.5,
            "day": pd.Timestamp("2024-02-28") + pd.to_timedelta(np.arange(count) % 3, "D"),
            "zone": np.arange(count) % 4.0,
            "risk": rng.choice(["007", "08"], count),
        }
    )
    table.loc[3, "monthly income"] = table.loc[4, "town"] = table.loc[5, "day"] = None
    table.loc[6, "zone"] = None
    return table


def write_arff(table, path):
    lines = ["% loans", "@relation loans"]
    for name, column in table.items():
        kind = "{" + ",".join(sorted({str(value) for value in column.dropna()})) + "}"
        kind = {"i": "numeric", "f": "real", "M": 'date "yyyy-MM-dd"'}.get(column.dtype.kind, kind)
        lines.append(f"@attribute '{name}' {kind}")
    rows = table.to_csv(index=False, header=False, na_rep="?", lineterminator="\n")
    Path(path).write_text("\n".join([*lines, "@data", rows]), encoding="utf-8")


def write(table, kind):
    if kind == "arff":
        write_arff(table, "t.arff")
    else:
        getattr(table, {"xlsx": "to_excel"}.get(kind, f"to_{kind}"))(f"t.{kind}", index=False)
    return f"t.{kind}"


def write_sheets(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")


@pytest.mark.filterwarnings("always::UserWarning")
@pytest.mark.parametrize("options", ["", "--categorical zone"])
def test_a_model_from_any_format_predicts_alike_from_any_other(options, run):
    results = []
    for kind in FORMATS:
        trained = run(f"train {write(loans(), kind)} {kind} --missing median {options} --json")
        assert trained.facts["classes"] == ["007", "08"] and "('id') names" in trained.err
        assert trained.facts["text_columns"][:3] == ["town", "owner", "day"]
    for kind, model in itertools.product(FORMATS, FORMATS):
        result = run(f"predict t.{kind} {model} --keep id --keep day --scores --json")
        assert result.err == ""
        results.append(result.facts)
    for facts in results:
        assert facts["kept"] == results[0]["kept"] and facts["correct"] == results[0]["correct"]
        assert facts["scores"] == pytest.approx(results[0]["scores"], abs=1e-6)


@pytest.mark.filterwarnings("ignore:column 1")
@pytest.mark.parametrize(
    ("kind", "place"), [("parquet", "row 4"), ("xlsx", "row 5"), ("arff", "line 14")]
)
def test_values_and_gaps_are_those_of_the_table(kind, place, run, monkeypatch):
    monkeypatch.setattr(stored, "CELLS_AT_ONCE", 1)
    path = write(table := loans(450), kind)
    (X, y), _ = data.read_whole(path, Reading(missing="median"))
    for name in ("monthly income", "zone"):
        np.testing.assert_array_equal(X[name], table[name])
    assert X.town.fillna("").tolist() == table.town.fillna("").tolist()
    assert y.tolist() == table.risk.tolist()
    assert f"{place}, column 2 ('monthly income'): the value is missing" in run(f"train {path}").err


@pytest.mark.filterwarnings("always::UserWarning")
def test_parquet_types(run):
    table = pd.DataFrame(
        {
            "x": np.float32([0.1, 0.7, 0.2]),
            "list": [[1], [2, 3], None],
            "kind": pd.Categorical(["a", "b", "a"]),
        },
        pd.Index(pd.array([2**60 + 1, None, 5]), name="key"),
    )
    table.to_parquet("t.parquet")
    assert "row 1, column 3 ('list'): it holds a list" in run("train t.parquet --ignore key").err
    (X, _), _ = data.read_whole("t.parquet", Reading(ignore=["list", "key"]))
    assert X.x.tolist() == [0.1, 0.7, 0.2]
    run("train t.parquet m --ignore list --ignore key")
    kept = run("predict t.parquet m --keep key --json").facts["kept"]
    assert kept == {"key": [str(2**60 + 1), "", "5"]}


@pytest.mark.filterwarnings("ignore:the table starts")
def test_a_sheet_with_a_title_and_numbers_typed_as_text(run):
    rows = [[1.234, "a"], ["2,5", "b"], [], ["1.234", "a"]]
    write_sheets(loans=[["Loans"], [], *([None, *row] for row in [["size", "kind"], *rows])])
    assert data.read_whole("t.xlsx", Reading())[0].X["size"].tolist() == [1.234, 2.5, 1234]
    write_sheets(loans=[["size", "kind"], [1.5, "a"], ["1,234", "b"]])
    assert "could have decimals or thousands" in run("train t.xlsx").err


def test_several_sheets_need_a_choice(run):
    rows = [["x", "y"], [1.5, 0], [2.5, 1]]
    write_sheets(old=rows, new=[*rows, [3.5, 1]])
    assert "sheets 'old', 'new'. Choose one with --sheet" in run("train t.xlsx").err
    assert run("train t.xlsx --sheet new --json").facts["training_rows"] == 3
    assert "no such sheet" in run("train t.xlsx --sheet newer").err
    assert "--sheet is for workbooks" in run(f"train {write(loans(), 'csv')} --sheet 1").err


def test_arff_as_weka_quotes_it(run):
    head = "@relation t\n@attribute town {Lyon,'New York','a, b'}\n@attribute y real\n@data\n"
    Path("t").write_text(head + "Lyon,0\n'New York', 1\n\n'a, b',1\nLyon,0\n")
    (X, y), _ = data.read_whole("t", Reading())
    assert X.town.tolist() == ["Lyon", "New York", "a, b", "Lyon"] and y.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("@attribute a string\n@data\nx\n", "SciPy cannot read it as ARFF (String attributes"),
        ("@attribute a real\n@attribute y real\n@data\n{0 1}\n", "sparse ARFF"),
        ("@attribute a real\n", "without a @data line"),
        ("@attribute a real\n@attribute y real\n@data\n1,0\n%\n1,5,0\n", "line 7 has 3 values"),
        ("@attribute a real\n@attribute y real\n@data\n", "no rows of data"),
    ],
)
def test_arff_that_cannot_be_read(text, message, run):
    Path("t").write_text(f"@relation t\n{text}")
    assert message in run("train t").err


@pytest.mark.parametrize("kind", ["parquet", "xlsx"])
def test_damage_size_and_a_missing_package_each_get_one_line(kind, run, monkeypatch):
    content = Path(path := write(loans(), kind)).read_bytes()
    Path("cut").write_bytes(content[:-20])
    assert (result := run("train cut")).status == 1 and result.err.count("\n") == 1
    monkeypatch.setattr(archive, "host_memory", lambda: 1000)
    assert "oversized" in run(f"train {path}").err
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert 'pip install ".[tables]"' in run(f"train {path}").err
