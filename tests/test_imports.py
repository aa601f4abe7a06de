import gc
import sys

import pytest

from jaxsmo._util.imports import imported


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_an_import_leaves_the_collector_as_it_was(is_enabled, is_frozen, monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxsmo.pairs", raising=False)
    try:
        (gc.enable if is_enabled else gc.disable)()
        (gc.freeze if is_frozen else gc.unfreeze)()
        assert imported("pairs").__name__ == "jaxsmo.pairs"
        with pytest.raises(ModuleNotFoundError):
            imported("missing")
        assert (gc.isenabled(), bool(gc.get_freeze_count())) == (is_enabled, is_frozen)
    finally:
        gc.unfreeze()
        gc.enable()
