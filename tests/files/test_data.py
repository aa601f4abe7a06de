import bz2
import gzip
import io
import lzma
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from jaxsmo.files import data, sources
from jaxsmo.files.reading import Reading

CLEAN = """size,home town,weight,kind
1.5,New York,1200.25,a
-2.25,Lyon,980,b
0.125,New York,1500.5,a
4,Lyon,2000,b
"""
ROWS = [
    [1.5, "New York", 1200.25],
    [-2.25, "Lyon", 980],
    [0.125, "New York", 1500.5],
    [4, "Lyon", 2000],
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
LIBSVM = "+1 1:0.5 3:-2\n-1 2:1e3 # a note\n\n2\n"


@pytest.fixture
def read(tmp_path):
    def read_content(content, **options):
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        return data.read_whole(tmp_path / "data", Reading(**options))

    return read_content


def quoted(text):
    return "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines())


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1200", "1.200").replace("1500", "1\u00a0500"),
    "quoted thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "crlf and a byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("a\n", "a\n\n  \n,,,\n"),
    "spaces": CLEAN.replace(",", " , ").replace("New York", "New\u00a0York"),
    "quotes": quoted(CLEAN),
    "single quotes": quoted(CLEAN).replace('"', "'"),
    "single quotes where needed": CLEAN.replace("New York", "'New York'"),
    "single quotes and spaces": quoted(CLEAN).replace('"', "'").replace(",", "  "),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "an empty first column": "".join("," + line for line in CLEAN.splitlines(True)),
    "a line break in a value": CLEAN.replace("New York", '"New\nYork"'),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "sep line": "sep=;\n" + EUROPEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
}
R_TABLE = quoted(CLEAN).splitlines(True)
R_TABLE = R_TABLE[0] + "".join(f'"{n}",{line}' for n, line in enumerate(R_TABLE[1:], 1))
SAME_WITH_A_WARNING = {
    "R's write.table": R_TABLE.replace(",", " "),
    "R's write.table with commas and names": R_TABLE.replace('\n"', '\n"car '),
    "title": "Sales, March\n\n" + CLEAN,
    "padded title": "Sales 2024;;;\n;;;\n" + EUROPEAN,
    "comments": "# made, today, at, noon\n" + CLEAN,
    "row numbers": "".join(f"{n or ''},{line}" for n, line in enumerate(CLEAN.splitlines(True))),
}


@pytest.mark.parametrize("name", [*SAME, *SAME_WITH_A_WARNING])
def test_a_table_as_people_save_it(name, read):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (X, y), layout = read((SAME | SAME_WITH_A_WARNING)[name])
    assert len(caught) == (name in SAME_WITH_A_WARNING)
    assert X.columns.tolist() == ["size", "home town", "weight"]
    assert (X.to_numpy().tolist(), y.tolist()) == (ROWS, list("abab"))
    places = {"columns": 4, "features": [0, 1, 2], "label": 3, "label_name": "kind", "ids": []}
    assert layout.items() >= places.items()


def test_single_quotes_hold_delimiters_and_leave_apostrophes_alone(read):
    cells = [r"""'a, \'b\' "c"'""", "'t Hooft", "rock 'n' roll", "\"x,'y',z\"", "'it''s'"]
    (X, _), _ = read("name,x,y\n" + "".join(f"{cell},1.5,0\n" for cell in cells))
    assert X["name"].tolist() == ["a, 'b' \"c\"", "'t Hooft", "rock 'n' roll", "x,'y',z", "it's"]


@pytest.mark.filterwarnings("ignore:column 1 has no name")
def test_the_header_option_loses_no_row(read):
    assert read(R_TABLE, header=True)[0].X.to_numpy().tolist() == ROWS
    with pytest.raises(ValueError, match="line 1 lacks a name"):
        read(CLEAN.replace(",kind", ""), header=True)


@pytest.mark.parametrize(
    ("name", "place", "values", "is_id"),
    [
        ("id", 0, range(1, 21), True),
        ("n", 0, range(20), True),
        ("n", 0, range(520, 500, -1), True),
        ("n", 0, [n * 3 // 2 for n in range(20)], True),
        ("who", 0, [f"person {n}" for n in range(20)], True),
        ("PassengerId", 1, [n**3 for n in range(20)], True),
        ("Unnamed: 0", 0, [7, *(n**2 for n in range(19))], True),
        ("n", 1, range(20), False),
        ("height", 0, [n**2 for n in range(20)], False),
        ("shop_id", 0, [n % 3 for n in range(20)], False),
        ("index", 1, [n / 7 for n in range(20)], False),
        ("acid", 1, range(20), False),
    ],
)
def test_a_column_of_ids_is_left_out_unless_it_is_kept(name, place, values, is_id, read):
    table = pd.DataFrame({"x": np.arange(20) % 3 + 0.5, "y": np.arange(20) // 10})
    table.insert(place, name, values)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (name in read(table.to_csv(index=False))[0].X) != is_id
        assert name in read(table.to_csv(index=False), keep=[name])[0].X
        assert name in read(table.drop(columns="x").to_csv(index=False))[0].X
    assert [f"--keep {place + 1}" in str(warning.message) for warning in caught] == [True] * is_id


@pytest.mark.parametrize(
    ("typed", "classes"),
    [
        ("007 7 0042 +7", ["007", "7", "0042", "7"]),
        ("1 +1 1.0 1.000000e+00 -0", [1, 1, 1, 1, 0]),
        ("1E3 1000", ["1E3", "1000"]),
        (f"{2**64} {2**64 + 1}", [str(2**64), str(2**64 + 1)]),
        (f"{2**53} {2**53 + 1} 1.0", [2**53, 2**53 + 1, 1]),
        ("1_11 11_1 1_2", ["1_11", "11_1", "1_2"]),
        ("1.0 " * 50 + "01", ["1"] * 50 + ["01"]),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.filterwarnings("ignore:the label has")
def test_distinct_codes_stay_distinct(typed, classes, read, monkeypatch):
    monkeypatch.setattr(sources, "PIECE", 100)
    assert read("x,y\n" + "".join(f"0.5,{y}\n" for y in typed.split()))[0].y.tolist() == classes


@pytest.mark.parametrize(
    "text", ["1\t2.5\t-1\n3\t4\t1\n", " " * 50 + "1   2.5 -1\n 3 4\t 1", "1,2.5,-1\n3,4,+1"]
)
def test_a_table_with_no_header(text, read):
    (X, y), _ = read(text)
    assert (X.tolist(), y.tolist()) == ([[1, 2.5], [3, 4]], [-1, 1])


def test_a_table_of_text_alone(read):
    body = "red,round,yes\nblue,flat,no\nred,flat,yes\nblue,round,no\n"
    assert read(body)[0].X.shape == read("colour,shape,edible\n" + body)[0].X.shape == (4, 2)


def test_options_choose_the_columns(read):
    (X, y), layout = read(CLEAN, label="Home_Town", ignore=["1"], categorical=["weight"])
    assert X.to_numpy().tolist()[:2] == [["1200.25", "a"], ["980", "b"]]
    assert (y[0], layout["features"], layout["label"]) == ("New York", [2, 3], 1)
    assert read(CLEAN.encode("utf-16"), encoding="utf-16")[0].X.to_numpy().tolist() == ROWS
    assert (
        read(("\ufeff" + CLEAN).encode("utf-16-le"), encoding="utf-16-le")[0].X.columns[0] == "size"
    )
    assert read("1,234;1\n2,500;0\n", decimal=",")[0].X.tolist() == [[1.234], [2.5]]
    assert read("1,234;1\n2,500;0\n", decimal=".")[0].X.tolist() == [[1234], [2500]]
    assert read("0,1,2\n0.5,1.5,1\n", header=True)[0].X.shape == (1, 2)
    assert read("0,1,2\n0.5,1.5,1\n", header=False)[0].X.shape == (2, 2)
    assert read(CLEAN.replace("Lyon", "NA"), categorical=["2"])[0].X.iloc[1, 1] == "NA"
    assert read("1,9007199254740993\n2,1\n")[0].y.tolist() == [2**53 + 1, 1]


def npz(**members):
    np.savez(stream := io.BytesIO(), **members)
    return stream.getvalue()


FAULTS = [
    (CLEAN.replace("980", ""), r"line 3, column 3 \('weight'\): the value is missing"),
    (CLEAN.replace("980", "n/a"), r"line 3, column 3 .*missing \('n/a'\)"),
    (CLEAN.replace("Lyon", "?", 1), r"line 3, column 2 .*missing.*--categorical 2"),
    (CLEAN.replace("980", "9 8O"), "line 3, column 3 .*'9 8O' is not a finite number"),
    (CLEAN.replace("980", "inf"), "line 3, column 3 .*'inf'"),
    (CLEAN.replace("\n-", "\n\n\n-").replace("980,b", "980"), "line 5, column 4 .*missing"),
    (CLEAN.replace("New York", '"New\nYork"').replace("2000", "x"), "line 7, column 3"),
    (CLEAN.replace("980", "980,1"), "line 3, column 5: 'b' lies outside"),
    (CLEAN + "1,Lyon,2,a\n" * 300 + "1,Lyon,2,a,b,c,d\n", "line 306, column 5: 'b' lies outside"),
    (CLEAN.replace("Lyon", '"Lyon', 1), "line 3: a quote is never closed"),
    (CLEAN.replace("980", "9\0"), "line 3 holds a NUL"),
    (CLEAN.replace("weight", "size"), "more than one column is named 'size'"),
    (CLEAN.replace("weight", ""), "line 1 lacks a name"),
    (CLEAN.splitlines()[0], "no rows of data, only the header"),
    (EUROPEAN.replace("2,25", "2.25"), "line 3, column 1 .*decimal comma"),
    ("a,b\n12 kg,1\n14 kg,0\n", "line 2, column 1 .*'12 kg' is not a finite number"),
    ("1,234;1\n2,500;0\n", "line 1, column 1: '1,234' could have decimals or thousands"),
    ("oops,2,1\n1,2,0\n3,4,1\n", "line 1, column 1: with 'oops'.*--no-header"),
    (",2,1\n1,2,0\n3,4,1\n", "line 1, column 1: the value is missing"),
    ("1,2\n1,2,0\n3,4,1\n", "line 1, column 3: the value is missing"),
    ("0,1,2\n0.5,1.5,1\n", "could be a header"),
    ("0,1,kind\n" + "1,2,a\n3,4,b\n" * 10, "could be a header"),
    ("1\n2\n", "no columns but the label"),
    ("", "no rows of data"),
    (CLEAN.replace("Lyon", "Nîmes").encode("cp1252"), "not UTF-8 text.*--encoding"),
    (CLEAN.encode("utf-16"), "not UTF-8 text.*--encoding.*utf-16"),
    (CLEAN.encode("utf-16-le"), "NUL.*--encoding.*utf-16"),
    ('[{"a": 1, "y": 0}, {"a": 2, "y": 1}]', "JSON.*CSV"),
    (lzma.compress(CLEAN.encode()), "compressed.*Unpack"),
    (pickle.dumps(ROWS), "a pickle"),
    ("a,y\n“1.5”,0\n“2.5”,1\n", "line 2, column 1 .*not a finite number"),
    ("kind,x,id\n0,1.5,r1\n1,2.5,r2\n", r"column 3 \('id'\) holds IDs.*--label"),
    (gzip.compress(CLEAN.encode())[:-12], "truncated"),
    ("1 1 : 5 2 : 3\n0 1 : 4 2 : 1\n", "line 1, column 3: expected index:value"),
    ("1,1:5,2:3\n0,1:4,2:1\n", "line 1, column 1: the label '1,1:5,2:3'.*--delimiter"),
    ("1 1:5, 2:3\n0 1:4, 2:1\n", "line 1, column 3: .*'5,'"),
    ("1 a:5 b:3\n0 a:4 b:1\n", "line 1, column 3: expected index:value"),
    ('"1 1:5 2:3"\n"0 1:4 2:1"\n', "line 1, column 1: the label"),
    ("1,2 1:5\n0,1 1:4\n", "line 1, column 1: the label '1,2'"),
    ("1 1:1_0\n", "line 1, column 3: .*'1_0'"),
    ("1 1=5 2=3\n0 1=4 2=1\n", "line 1, column 3: expected index:value"),
    ("1 1::5\n0 1::4\n", "line 1, column 3: the value of index 1"),
    (f"{2**53 + 1} 1:1\n{2**53} 1:2\n", "cannot keep labels"),
    (LIBSVM.replace("3:-2", "3:x"), "line 1, column 10: the value of index 3"),
    (LIBSVM.replace("1e3", "nan"), "line 2, column 4: .*'nan'"),
    (LIBSVM.replace("3:-2", "1:-2"), "line 1, column 10: the index 1 follows 1"),
    (LIBSVM.replace("3:-2", "99999999999:1"), "line 1, column 10: .*past the limit"),
    (LIBSVM + "1 4:1 7\n", "line 5, column 7: expected index:value"),
    (LIBSVM + "cat 4:1\n", "line 5, column 1: the label 'cat'"),
    ("1:0.5 2:1\n1:2 2:3\n", "line 1, column 1: the label is missing"),
    ("1 1:0,5 2:1,5\n0 1:2,5 2:3,5\n", "line 1, column 3: .*'0,5'"),
    (npz(a=np.ones((2, 2))), "no array 'X', only 'a'"),
    (npz(X=np.ones(2)), "X must be a 2-D array"),
    (npz(X=np.ones((2, 2)), y=np.ones(3)), "y must have 2 labels"),
    (npz(X=np.array([[1, 2], [3, np.nan]])), r"X\[1, 1\] is nan"),
    (npz(X=np.array([[print]])), "pickled objects"),
    (npz(X=np.ones((2, 2)))[:-9], "truncated"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named_with_its_place(content, message, read):
    with pytest.raises(ValueError, match=f"data: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("Lyon", "LYON.", 1), "'LYON.', 'Lyon', which count as different"),
        ("day,y\n" + "45293,0\n45366,1\n" * 5, "could be a spreadsheet's dates"),
        (CLEAN + "3.375,Total,5680.75,a\n", "the last row has 'Total'"),
        ("x,who,y\n" + "".join(f"1,row{n},{n % 2}\n" for n in range(30)), "--ignore"),
        (CLEAN.replace("Lyon", '"Lyon') + "1,Lyon,2,a\n" * 5, "line 3: a quoted value runs over"),
    ],
)
def test_what_is_readable_but_odd_gets_a_warning(content, message, read):
    with pytest.warns(UserWarning, match=message):
        read(content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress])
def test_libsvm_text(pack, read):
    (X, y), layout = read(pack(("\ufeff" + LIBSVM.replace("\n", "\r\n")).encode()))
    assert X.toarray().tolist() == [[0.5, 0, -2], [0, 1000, 0], [0, 0, 0]]
    assert y.tolist() == [1, -1, 2]
    assert layout == {"index_base": 1}


@pytest.mark.filterwarnings("ignore:words after a row's last pair")
@pytest.mark.parametrize(
    "text",
    [
        "1 1: 8 2: 3\n-1 2: 1\n",
        "\t1\t1:\t8\t\t2:3 \n-1  2:  1",
        "+1.0 +1:0x1p3 02:3.\n-1 2:.1e1\n",
        "1 1:8 2:3 first_row.png\n-1 2:1 // second\n",
    ],
)
def test_what_svm_train_reads(text, read):
    (X, y), _ = read(text)
    assert (X.tolist(), y.tolist()) == ([[8, 3], [0, 1]], [1, -1])


def test_libsvm_text_may_start_with_many_empty_rows(read):
    assert read("1\n" * 300 + "0 2:1\n")[0].X.shape == (301, 2)


def test_sparse_text_stays_sparse_and_keeps_its_base(read):
    (X, _), layout = read("1 0:1\n-1 2000000000:1\n")
    assert sparse.issparse(X)
    assert (X.shape, layout) == ((2, 2_000_000_001), {"index_base": 0})


@pytest.mark.parametrize(
    "text",
    [
        "Mon 12:30,1.5,a\nMon 12:30,2.5,b\n",
        "1.5,a,Mon 12:30\n2.5,a,Mon 12:30\n",
        "1.5 12:30 a\n2.5 12:30 b\n",
        "x,odds,score\n1.5,3:1,2:0\n2.5,3:1,1:1\n",
    ],
)
def test_times_and_ratios_do_not_make_a_table_libsvm_text(text, read):
    assert read(text)[0].X.shape == (2, 2)


def test_arrays(read):
    content = npz(X=np.eye(2), y=[0, 1], X_test=np.ones((1, 2), np.uint8), y_test=[b"a"])
    assert read(content)[0].y.tolist() == [0, 1]
    assert read(content, array="X_test")[0].y.tolist() == ["a"]


def test_pieces_change_nothing(read, monkeypatch):
    text = CLEAN + '1.5,"New\nYork",1200.25,a\n' * 40
    for size in range(70, 95):
        monkeypatch.setattr(sources, "PIECE", size)
        assert read(text)[0].X.to_numpy().tolist() == ROWS + [ROWS[0]] * 40
        with pytest.raises(ValueError, match="line 86, column 1"):
            read(text + "x,Lyon,1,a\n")
    assert read("1 1:1\n" * 30 + "0 2:5\n")[0].X[-2:].tolist() == [[1, 0], [0, 5]]


@given(
    X=arrays(float, (6, 3), elements=st.floats(-1e300, 1e300), unique=True),
    form=st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ","), (" ", ".")]),
    header=st.booleans(),
)
def test_every_digit_is_read(X, form, header, tmp_path_factory):
    path, y = tmp_path_factory.getbasetemp() / "table", np.arange(6) + 0.5
    frame = pd.DataFrame(np.c_[X, y], columns=list("abcy"))
    frame.to_csv(path, sep=form[0], decimal=form[1], header=header, index=False)
    np.testing.assert_array_equal(np.column_stack(data.read_whole(path, Reading())[0]), frame)
    dump_svmlight_file(X, y, str(path), zero_based=False)
    np.testing.assert_allclose(data.read_whole(path, Reading())[0].X, X, rtol=1e-15)


@given(text=st.text('019.,;:-e"# \t\nab', max_size=60))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_text_is_read_or_refused_by_name(text, tmp_path_factory):
    (path := tmp_path_factory.getbasetemp() / "noise").write_text(text)
    try:
        (X, y), _ = data.read_whole(path, Reading())
    except ValueError as error:
        assert str(error).startswith(str(path))
    else:
        assert X.shape[0] == len(y) > 0
