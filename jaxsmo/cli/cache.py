"""JAX's persistent cache of compiled programs: its folder, its size and its bad entries."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

import platformdirs

# A program takes tens of kilobytes, so this keeps thousands of them.
LARGEST_SIZE = 256 << 20
_FOLDER = "JAX_COMPILATION_CACHE_DIR"
# JAX reports an entry that it cannot read or write only by this warning, and never replaces it.
_COMPLAINT = r"Error \w+ persistent compilation cache entry for '([^']+)'"


def own_folder() -> Path:
    """Return where compiled programs are kept, unless the user names another folder."""
    return platformdirs.user_cache_path("jaxsmo", appauthor=False, opinion=False)


def switch_on() -> None:
    """Have JAX, which is yet to be imported, keep its programs. The user's settings come first."""
    if _FOLDER not in os.environ:
        try:
            folder = own_folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # With no home to write in, every run compiles.
            return
        if not os.access(folder, os.W_OK):
            return
        os.environ[_FOLDER] = str(folder)
    # Our programs each compile in less than the second below which JAX would not keep them.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES", "-1")


def hear_every_complaint() -> None:
    """Let JAX's warnings of bad entries through to `heal`, whatever the user's filters are."""
    warnings.filterwarnings("always", _COMPLAINT)


def _entries() -> list[Path]:
    return list(Path(os.environ[_FOLDER]).glob("*-cache")) if os.environ.get(_FOLDER) else []


def heal(warning: str) -> bool:
    """Delete the entries of a program that JAX complains of, and tell whether it was such a case.

    JAX compiles a program that it could not read, and stores it if it then finds no entry.
    """
    if not (complaint := re.match(_COMPLAINT, warning)):
        return False
    try:
        for entry in _entries():
            if entry.name.startswith(f"{complaint[1]}-"):
                entry.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def trim() -> None:
    """Delete the entries that were used longest ago, until our own folder is within its size."""
    with suppress(OSError, RuntimeError):  # Another run may be deleting them too.
        if os.environ.get(_FOLDER) != str(own_folder()):
            return
        facts = {entry: entry.stat() for entry in _entries()}
        excess = sum(fact.st_size for fact in facts.values()) - LARGEST_SIZE
        for entry in sorted(facts, key=lambda e: max(facts[e].st_atime, facts[e].st_mtime)):
            if excess <= 0:
                return
            entry.unlink()
            excess -= facts[entry].st_size
