"""The entry point: sets the process up, runs a command, and turns mistakes into one line."""

import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from jaxsmo.cli.arguments import parse

# The shell's conventions for a process ended by Ctrl-C, and by a reader that has gone away.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def cache_folder() -> Path:
    """Return where compiled programs are kept: in the user's own cache folder."""
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    chosen = Path(os.environ.get(variable, ""))
    return (chosen if chosen.is_absolute() else usual) / "jaxsmo"


def _keep_compiled_programs() -> None:
    """Switch JAX's persistent cache on. The user's own settings come first."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder = cache_folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # no home to write in: every run compiles
            return
        if not os.access(folder, os.W_OK):
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    # Our programs each compile in less than the second below which JAX would not keep them.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES", "-1")


def _import_command(name: str) -> Any:
    if "jax" in sys.modules:  # called from a program, whose settings are its own
        return importlib.import_module(f"jaxsmo.cli.{name}")
    _keep_compiled_programs()
    # Recording where each operation was written takes a fifth of the time to load a program.
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # The libraries' objects live to the end, so the collector would walk them again and again.
    gc.disable()
    try:
        return importlib.import_module(f"jaxsmo.cli.{name}")
    finally:
        gc.freeze()
        gc.enable()


def _say(kind: str, message: object) -> None:
    print(f"jaxsmo: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", message)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    options = parse(sys.argv[1:] if argv is None else argv)
    try:
        command = _import_command(options.command)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on exit
        return _PIPE_CLOSED
    except OSError as error:
        _say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
    except MemoryError as error:
        _say("error", f"out of memory. {error}")
    except ValueError as error:
        _say("error", error)
    else:
        return 0
    return 1


def run_process() -> NoReturn:
    """Be the whole process. Every file is closed by then, so the libraries are not torn down."""
    status = main()
    with suppress(OSError):
        sys.stdout.flush()  # what a failed command had printed
    os._exit(status)
