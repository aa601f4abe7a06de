"""The entry point: sets the process up, runs a command, and turns mistakes into one line."""

import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from jaxsmo._util.imports import imported
from jaxsmo.cli.arguments import parse

# The shell's conventions for a process ended by a signal, and by a reader that has gone away.
_SIGNALLED, _PIPE_CLOSED = 128, 141
# XLA's status code for a device whose memory is full.
_DEVICE_IS_FULL = "RESOURCE_EXHAUSTED"


class _Terminated(KeyboardInterrupt):
    """Unwinds as Ctrl-C does, which saves the checkpoint. Its argument is the signal."""


def _terminate(number: int, _: object) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for the first.
    raise _Terminated(number)


def _import_command(name: str) -> Any:
    if "jax" in sys.modules:  # called from a program, whose settings are its own
        return imported(f"cli.{name}")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    command = imported(f"cli.{name}")
    gc.freeze()  # The libraries' objects live to the end, so the collector need never walk them.
    return command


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
    except KeyboardInterrupt as stop:
        with suppress(OSError):  # After a hang-up there is no terminal to write to.
            _say("error", "interrupted")
        return _SIGNALLED + int(stop.args[0] if isinstance(stop, _Terminated) else signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on exit
        return _PIPE_CLOSED
    except OSError as error:
        _say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
    except MemoryError as error:
        _say("error", f"out of memory. {error}")
    except (ValueError, RuntimeError) as error:
        if _DEVICE_IS_FULL in str(error):
            detail = str(error).partition(_DEVICE_IS_FULL)[2].strip(": \n").partition("\n")[0]
            remedy = "Free some of it, or give --device cpu or, to train, a smaller --cache-size"
            _say("error", f"the device is out of memory. {remedy}. ({detail})")
        elif isinstance(error, ValueError):
            _say("error", error)
        else:
            raise
    else:
        return 0
    return 1


def run_process() -> NoReturn:
    """Be the whole process. Every file is closed by then, so the libraries are not torn down."""
    for name in ("SIGTERM", "SIGHUP"):
        # A signal that is ignored, as under nohup, stays so.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _terminate)
    status = main()
    with suppress(OSError):
        sys.stdout.flush()  # what a failed command had printed
    os._exit(status)
