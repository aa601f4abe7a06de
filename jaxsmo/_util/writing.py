"""Writes a file whole or not at all, and a stream in place."""

import errno
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NoReturn

type FilePath = str | os.PathLike[str]

# The folder in which a process finds its own open files.
_DESCRIPTORS = "/dev/fd"
# Linux follows no longer chain of symbolic links.
_MOST_LINKS = 40


def descriptor(path: FilePath) -> int | None:
    """Return the number of the open stream that a path such as `/dev/stdout` stands for."""
    name = os.fspath(path)
    for _ in range(_MOST_LINKS):
        folder, last = os.path.split(name)
        if last.isdecimal() and os.path.realpath(folder) == os.path.realpath(_DESCRIPTORS):
            return int(last)
        if not os.path.islink(name):
            break
        name = os.path.join(folder, os.readlink(name))
    return None


def is_stream(path: FilePath) -> bool:
    """Tell whether `path` is a pipe, a device or an open stream, none of which can be replaced."""
    return descriptor(path) is not None or (os.path.exists(path) and not os.path.isfile(path))


def check_writable(path: FilePath) -> None:
    """Raise the error that writing `path` would, so that no work is done in vain."""
    name = os.fspath(path)
    folder = os.path.dirname(os.path.realpath(name))
    if os.path.isdir(name) or not os.path.basename(name):
        raise IsADirectoryError(errno.EISDIR, "A file's name is needed, not a folder's", name)
    if descriptor(name) is not None:
        os.stat(name)  # Whoever opened the stream had the permission, so it only has to be open.
        return
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "Its folder does not exist", name)
    if not os.access(name if os.path.exists(name) else folder, os.W_OK):
        raise PermissionError(errno.EACCES, "Permission denied", name)


class _Unseekable(io.FileIO):
    """A stream that may append, so that a writer which went back would land at its end."""

    def seekable(self) -> bool:
        return False

    def tell(self) -> NoReturn:
        raise io.UnsupportedOperation("a stream has no position")


def _open_stream(path: FilePath) -> BinaryIO:
    # Opening the name again would start at the beginning of a file that the shell redirected to.
    number = descriptor(path)
    return io.BufferedWriter(_Unseekable(path if number is None else os.dup(number), "w"))


def _open_nameless(folder: str) -> int | None:
    """Create a file with no name in `folder`, if the system can give it one later."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):  # Not every file system has such files.
            return os.open(folder, os.O_WRONLY | os.O_TMPFILE, 0o666)
    return None


@contextmanager
def _new_file(path: str, like: str) -> Iterator[BinaryIO]:
    """Create a file with the permissions of `like`, if that exists.

    On Linux it has no name until it is whole, so that even a killed process leaves nothing.
    """
    nameless = _open_nameless(os.path.dirname(path))
    source = path if nameless is None else f"{_DESCRIPTORS}/{nameless}"
    with open(path, "xb") if nameless is None else open(nameless, "wb") as stream:
        with suppress(FileNotFoundError):
            shutil.copymode(like, source)
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
        if nameless is not None:
            # The descriptor is ignored for an absolute path, but makes Python follow the link.
            os.link(source, path, src_dir_fd=nameless)


@contextmanager
def atomic(path: FilePath) -> Iterator[BinaryIO]:
    """Yield a stream whose content takes the place of `path` if the block ends without an error."""
    check_writable(path)
    if is_stream(path):
        with _open_stream(path) as stream:
            yield stream
        return
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".jaxsmo-{uuid.uuid4().hex}.tmp")
    try:
        with _new_file(draft, target) as stream:
            yield stream
        os.replace(draft, target)
    except OSError as error:
        if error.filename == draft:
            error.filename = os.fspath(path)
        raise
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
