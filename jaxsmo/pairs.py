"""Keeps the pickles of version 0.1.0 readable, which name their selection rule by this path."""

import sys

from jaxsmo.core import rules

sys.modules[f"{__name__}.rules"] = rules
