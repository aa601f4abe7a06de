import pytest
from matplotlib.figure import Figure


@pytest.fixture
def ax():
    """Axes that need no display. Drawing them afterwards shows that they can be saved."""
    figure = Figure((3, 2), dpi=40)
    yield figure.subplots()
    figure.draw_without_rendering()


@pytest.fixture
def drawn(ax):
    """Find the places of the dots, or the points of the line, that have a label."""

    def find(label):
        (artist,) = (a for a in [*ax.collections, *ax.lines] if a.get_label() == label)
        return artist.get_xydata() if artist in ax.lines else artist.get_offsets().data

    return find
