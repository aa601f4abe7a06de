"""Finds a model's columns in a table that it is to predict."""

from collections.abc import Collection
from contextlib import suppress

from jaxsmo.files import identifiers, words
from jaxsmo.files.reading import Expected, Reading
from jaxsmo.files.roles import Roles, columns_of, place_of
from jaxsmo.files.table import TableRows

# The places of the features, and that of the label.
Found = tuple[list[int], int | None]


def _by_position(block: TableRows, columns: list[int], expected: Expected) -> Found:
    """Find the training file's columns in their order, with or without its label and its IDs."""
    count, layout = expected.width, expected.layout
    total, label = layout.get("columns", count + 1), layout.get("label", count)
    features, ids = layout.get("features", range(count)), set(layout.get("ids", ()))
    # Each form that the file may have, as the places in the training file that it holds.
    forms = [range(total), range(total + 1) if label is None else sorted({*range(total)} - {label})]
    forms += [[place for place in form if place not in ids] for form in forms]
    fitting = [dict(zip(form, columns, strict=True)) for form in forms if len(form) == len(columns)]
    if not fitting:
        wanted = f"{total}, or {total - 1} without the label" if label is not None else total
        raise ValueError(f"it has {len(columns)} columns, and the model takes {wanted}")
    places = fitting[0]
    if not all(identifiers.could_be_ids(block.present(places[p])) for p in ids & places.keys()):
        places = fitting[-1]
    return [places[place] for place in features], places.get(total if label is None else label)


def _by_name(header: list[str], columns: list[int], expected: Expected) -> Found:
    names, other_names, layout = expected.names, expected.other_names, expected.layout
    places = words.find_columns(names, header, other_names)
    if lacking := [name for name, place in zip(names, places, strict=True) if place < 0]:
        raise ValueError(
            f"it lacks the model's columns {words.listed(lacking)}; its own are "
            f"{words.listed(header)}"
        )
    features, label = places.tolist(), None
    words.refuse_twins(header, [header[place] for place in features])
    if label_name := layout.get("label_name"):
        place = int(words.find_columns([label_name], header, [*names, *other_names])[0])
        label = place if place >= 0 else None
    elif not layout and len(others := set(columns) - set(features)) == 1:
        label = columns[-1] if columns[-1] in others else None
    return features, label


def _without_names(
    block: TableRows,
    reading: Reading,
    expected: Expected,
    columns: list[int],
    copied: list[int],
    chosen: int | None,
) -> Found:
    """Match by position. The `copied` columns may be ones that the training file did not have."""

    def among(columns: list[int]) -> Found:
        if chosen in columns and len(columns) == expected.width + 1:
            return [place for place in columns if place != chosen], chosen
        features, label = _by_position(block, columns, expected)
        if (reading.no_label or chosen is not None) and chosen != label:
            found = "no label" if label is None else f"the label in column {label + 1}"
            raise ValueError(f"with {len(columns)} columns, the model expects {found}")
        return features, label

    ids = [place for place in copied if identifiers.could_be_ids(block.present(place))]
    without_ids = None
    with suppress(ValueError):
        without_ids = among([place for place in columns if place not in ids])
    try:
        found = among(columns)
    except ValueError:
        if without_ids is not None:
            return without_ids
        with suppress(ValueError):
            return among([place for place in columns if place not in copied])
        raise
    if without_ids is not None and without_ids[0] != found[0]:
        raise ValueError(
            f"{block.title(ids[0])} could be a feature, or IDs that the model does not take. Name "
            "the label with --label, or give --no-label"
        )
    return found


def for_model(block: TableRows, reading: Reading, expected: Expected) -> Roles:
    """Find a model's columns: by name if both sides have names, and otherwise by position."""
    (columns, unused), header = columns_of(block), block.dialect.names
    names, _, categories, _, classes, layout, _ = expected
    chosen = None if reading.label is None else place_of(block, "--label", reading.label)
    copied = list(dict.fromkeys(place_of(block, "--keep", name) for name in reading.copied or ()))
    if header:
        words.refuse_twins(header, [header[place] for place in copied if header[place]])
    if names and header:
        features, label = _by_name(header, columns, expected)
    else:
        features, label = _without_names(block, reading, expected, columns, copied, chosen)
    label = None if reading.no_label else label if chosen is None else chosen
    text: dict[int, Collection[str] | None] = {features[p]: set(c) for p, c in categories.items()}
    if label is not None:
        is_unknown = reading.labels_are == "unused" and not block.holds_numbers(label)
        if reading.labels_are == "text" or is_unknown:
            text[label] = set(classes)
    return Roles(features, label, list(names) or None, text, unused, trained=layout, copied=copied)
