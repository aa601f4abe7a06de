"""Reads the arrays of a ZIP archive without trusting the sizes that it states."""

import lzma
import math
import zipfile
import zlib
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from jaxsmo._util.memory import host_memory

ZIP_START = b"PK\x03\x04"
# What the zipfile module raises for archives that are cut short, altered or encrypted.
DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, OSError)


def refuse_if_oversized(size: int) -> None:
    """Raise if `size` bytes would leave too little memory to work with them."""
    if size > host_memory() // 2:
        raise ValueError(
            f"it is oversized: it takes {size / 2**30:,.1f} GiB, and the limit is half of this "
            f"process's memory, {host_memory() / 2**31:,.1f} GiB"
        )


def _read_header(stream: IO[bytes], member: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    # NumPy evaluates the header as Python text, which can fail with nearly any exception.
    except Exception as error:
        raise ValueError(f"it is damaged: the header of {member} cannot be read") from error
    return shape, dtype


def read_array(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    """Return a `.npy` member. Its header is checked before any memory is reserved."""
    size = archive.getinfo(member).file_size
    refuse_if_oversized(size)
    with archive.open(member) as stream:
        shape, dtype = _read_header(stream, member)
        if dtype.hasobject:
            raise ValueError(f"{member} holds pickled objects, which are never loaded")
        if not dtype.itemsize or math.prod(shape) * dtype.itemsize != size - stream.tell():
            raise ValueError(f"{member} does not hold the {shape} values that it announces")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
