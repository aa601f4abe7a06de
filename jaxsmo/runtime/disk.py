"""The folder in which compiled programs last between processes. No fault in it is an error."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import jax
import platformdirs

from jaxsmo._util.writing import atomic

# Set to anything but "0", this keeps our programs off the disk, and leaves JAX's own cache alone.
SWITCH_OFF = "JAXSMO_NO_CACHE"
# A program takes up to a megabyte, and most take far less, so this keeps many hundreds.
LARGEST_SIZE = 256 << 20
# Only files with such names are ever deleted. They include those that earlier releases left.
_ENTRIES = f"*-{'[0-9a-f]' * 64}-cache"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_HAS_OWNERS = os.name == "posix"


def _is_private(facts: os.stat_result) -> bool:
    """Whether the user alone can write a file or folder. Loading a program runs its code."""
    return not _HAS_OWNERS or (facts.st_uid == os.geteuid() and not facts.st_mode & 0o022)


def folder() -> Path | None:
    """Return the cache's folder, made if need be, unless it is switched off or is not private."""
    settings = jax.config.values
    named = settings["jax_compilation_cache_dir"]
    is_off = os.environ.get(SWITCH_OFF, "0") not in ("", "0") or named == ""
    if is_off or not settings["jax_enable_compilation_cache"]:
        return None
    with suppress(OSError, RuntimeError):  # There may be no home, or none to write in.
        if named and "://" not in str(named):
            path = Path(named, "jaxsmo")
        else:
            path = platformdirs.user_cache_path("jaxsmo", appauthor=False, opinion=False)
        # Windows shows no owner, but keeps other users out of each one's profile.
        if _HAS_OWNERS or path.is_relative_to(Path.home()):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            return path if _is_private(path.stat()) else None
    return None


def entry_for(name: str, identity: str) -> Path | None:
    """Return the file for the program that `identity` describes, if there is a cache."""
    home = folder()
    return home and home / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()}-cache"


def _checksum(entry: Path, content: bytes) -> bytes:
    # With the name in it, one program's file cannot pass for another's.
    return hashlib.sha256(entry.name.encode() + content).digest()


def read(entry: Path) -> bytes | None:
    """Return what was written to `entry`, if it is whole and nobody else could have changed it."""
    try:
        with entry.open("rb") as stream:
            if not _is_private(os.fstat(stream.fileno())):
                return None
            checksum, content = stream.read(_CHECKSUM_BYTES), stream.read(LARGEST_SIZE)
    except OSError:
        return None
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(entry)
    return content if checksum == _checksum(entry, content) else None


def write(entry: Path, content: bytes) -> None:
    """Keep `content` if the disk allows. Of several writers, the last one's file stays whole."""
    discard(entry)
    with suppress(OSError), atomic(entry) as stream:
        if _HAS_OWNERS:
            os.fchmod(stream.fileno(), 0o600)
        stream.write(_checksum(entry, content) + content)
    _trim(entry.parent)


def discard(entry: Path) -> None:
    with suppress(OSError):
        entry.unlink()


def _trim(home: Path) -> None:
    """Delete the entries that were used longest ago, until the rest are within the size."""
    with suppress(OSError):  # Another process may be deleting them too, and will finish the job.
        facts = {entry: entry.stat() for entry in home.glob(_ENTRIES)}
        excess = sum(fact.st_size for fact in facts.values()) - LARGEST_SIZE
        for entry in sorted(facts, key=lambda entry: facts[entry].st_mtime):
            if excess <= 0:
                return
            discard(entry)
            excess -= facts[entry].st_size
