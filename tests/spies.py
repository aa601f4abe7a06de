"""Records what the library calls, without changing what it does."""

from contextlib import contextmanager
from typing import Any, NamedTuple

import jax.monitoring


class Call(NamedTuple):
    arguments: tuple
    keywords: dict
    result: Any


def spy(monkeypatch, owner, name):
    """Return a list that gains a `Call` whenever `owner.name` returns."""
    calls, function = [], getattr(owner, name)

    def recording(*arguments, **keywords):
        calls.append(Call(arguments, keywords, result := function(*arguments, **keywords)))
        return result

    monkeypatch.setattr(owner, name, recording)
    return calls


@contextmanager
def compilations():
    """Yield a list that gains the name of each program that is compiled."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
