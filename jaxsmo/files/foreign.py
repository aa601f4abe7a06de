"""Formats that users hold data in and that are not read, each with the way to convert it."""

import re

_AS_CSV = "Save it as CSV"
# How a file starts, and what to say of it.
_BINARY = {
    rb"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password. Save it as plain .xlsx or CSV",
    rb"\x93NUMPY": "one NumPy array. Write the rows and labels with numpy.savez(path, X=X, y=y)",
    rb"\x80[\x02-\x05]": f"a pickle, which is never loaded. {_AS_CSV} or with numpy.savez",
    rb"ARROW1\0": f"an Arrow file. {_AS_CSV} or Parquet",
    rb"\x89HDF|MATLAB \d\.\d MAT": f"an HDF5 or MATLAB file. {_AS_CSV} or with numpy.savez",
    rb"\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compressed, and not by gzip or bzip2. Unpack it",
}
_TEXT = {
    r'\s*(\[\s*[\[{]|\{\s*"[^"]*"\s*:)': f"JSON. {_AS_CSV}",
    r"(?i)\s*<(\?xml|!doctype|html|table)\b": f"XML or a web page. {_AS_CSV}",
}


def refuse_binary(start: bytes) -> None:
    """Raise if a file's first bytes are those of another format."""
    for pattern, kind in _BINARY.items():
        if re.match(pattern, start):
            raise ValueError(f"it is {kind}")


def refuse_text(start: str) -> None:
    """Raise if a file's first lines are those of another format."""
    for pattern, kind in _TEXT.items():
        if re.match(pattern, start):
            raise ValueError(f"it is {kind}")
