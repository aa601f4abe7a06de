"""`predict --keep`, and rows that keep their place in the output."""

import csv
import io
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsmo.cli import output
from jaxsmo.files import sources

pytestmark = pytest.mark.filterwarnings("always::UserWarning")

IDS = ["007", "1.50", "12E3", "Smith, J.", 'a "b"', "NA", "", "two\n\nlines", "9" * 20, "é  x "]


def write(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(rows)


def parsed(text, **options):
    return list(csv.reader(io.StringIO(text, newline=""), **options))


@pytest.fixture(autouse=True)
def model(run):
    rows = [[n + 0.5, n % 3 + 0.5, "low" if n < 5 else "high"] for n in range(10)]
    write("t.csv", [["a", "b", "label"], *rows])
    assert run("train t.csv m -t 0 -c 100 --missing median").status == 0


def test_cells_are_copied_as_typed(run, monkeypatch):
    monkeypatch.setattr(sources, "PIECE", 60)
    write("new.csv", [["a", "who", "b"], *([f"{n}.50", who, 1] for n, who in enumerate(IDS))])
    expected = [[who, f"{n}.50", "low" if n < 5 else "high"] for n, who in enumerate(IDS)]
    assert parsed(run("predict new.csv m --keep who --keep 1").out) == [
        ["who", "a", "label"],
        *expected,
    ]
    assert run("predict new.csv m --keep who --json").facts["kept"] == {"who": IDS}
    assert run("predict t.csv m --keep label --scores").out.startswith("given label,label,score\n")


def test_a_workbook_holds_texts_as_texts(run):
    ids = [*IDS, "=1+1", "#N/A"]
    write("new.csv", [["who", "a", "b"], *([who, 1, 1] for who in ids)])
    scores = run("predict new.csv m --scores --json").facts["scores"]
    assert run("predict new.csv m out.xlsx --keep who --scores").status == 0
    _, *rows = openpyxl.load_workbook("out.xlsx").active.rows
    assert [row[0].value or "" for row in rows] == ids
    assert {row[0].data_type for row in rows if row[0].value} == {"s"}
    assert [row[2].value for row in rows] == pytest.approx(scores)
    before = Path("out.xlsx").read_bytes()
    write("new.csv", [["who", "a", "b"], ["bell\a", 1, 1]])
    assert "Write CSV instead" in run("predict new.csv m out.xlsx --keep who").err
    assert Path("out.xlsx").read_bytes() == before


def test_only_a_workbook_of_predictions_is_replaced(run):
    assert run("predict t.csv m out.xlsx").status == run("predict t.csv m out.xlsx").status == 0
    book = openpyxl.load_workbook("out.xlsx")
    book.create_sheet("notes")
    book.save("out.xlsx")
    assert "has the sheets 'notes'" in run("predict t.csv m out.xlsx").err
    assert openpyxl.load_workbook("out.xlsx").sheetnames == ["predictions", "notes"]


def test_text_is_not_written_under_the_name_of_another_format(run):
    assert "CSV or xlsx" in run("predict t.csv m out.parquet").err
    assert not Path("out.parquet").exists()


@given(
    st.lists(
        st.text('=+@a ,;|"\t\n', max_size=6).map(lambda text: text + "x"), min_size=2, max_size=2
    )
)
def test_no_cell_is_a_formula_whatever_separator_a_spreadsheet_assumes(texts):
    text = "".join(output.csv_texts([(texts, [np.array([text], object) for text in texts])]))
    for delimiter in ",;|\t":
        cells = [cell for row in parsed(text, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+@"))]


def test_without_a_header_a_kept_column_may_be_a_new_one(run):
    write("new.csv", [["007", 1.5, 1, "low"], ["008", 8.5, 1, "high"]])
    assert run("predict new.csv m --keep 1").out == "column 1,label\n007,low\n008,high\n"
    write("new.csv", [["007", 1.5, 1], ["008", 8.5, 1]])
    assert "could be a feature, or IDs" in run("predict new.csv m --keep 1").err
    assert run("predict new.csv m --keep 1 --no-label").out.endswith("007,low\n008,high\n")


def test_a_row_of_nothing_but_gaps_keeps_its_place(run):
    Path("new.csv").write_text("a,b\n,\n1,1\n\n,\n9,1\n")
    result = run("predict new.csv m --json")
    assert result.facts["predictions"][1::2] == ["low", "high"] and result.facts["filled_rows"] == 2
    assert "line 2 has no values, and so have 1 more" in result.err
    Path("new.csv").write_text(",\n1,\n9,\n9,1\n")
    assert run("predict new.csv m").out.split()[1:] == ["low", "high", "high"]
    Path("new.csv").write_text("who,a,b\nAl,1,1\nTotal,1,1\n")
    assert "the last row has 'Total'" in run("predict new.csv m").err


def test_what_cannot_be_kept(run):
    assert "--keep who: no such column" in run("predict t.csv m --keep who").err
    Path("sparse").write_text("1 1:1\n")
    assert "--keep is for tables" in run("predict sparse m --keep 1").err
