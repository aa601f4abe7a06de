"""Imports one of our modules, and the large libraries behind it, quickly."""

import gc
import importlib
import sys
from types import ModuleType


def imported(name: str) -> ModuleType:
    """Import `jaxsmo.name` with the collector paused, and leave the collector as it was.

    JAX and scikit-learn make 400,000 lasting objects, which it would walk again and again.
    """
    name = f"jaxsmo.{name}"
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # What the caller has frozen must stay so.
            # Together these move the new objects to the oldest generation without walking them.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
