"""Whole documents fitted into rows, written plainly and slowly."""

from order.reference import packed_row

BUNDLE_ROWS = 1024


def fitted(documents, length, overlong):
    """One bundle's rows, each as a list of segments."""
    segments = []
    for tokens in documents:
        if len(tokens) <= length or overlong != "drop":
            kept = tokens if overlong == "split" else tokens[:length]
            segments += [kept[start : start + length] for start in range(0, len(kept), length)]
    rows, rooms = [], []
    for number in sorted(range(len(segments)), key=lambda number: -len(segments[number])):
        size = len(segments[number])
        if not any(room >= size for room in rooms):
            rows.append([])
            rooms.append(length)
        _, best = min((room, row) for row, room in enumerate(rooms) if room >= size)
        rows[best].append(number)
        rooms[best] -= size
    return [[segments[number] for number in row] for row in sorted(map(sorted, rows))]


def file_rows(documents, pack):
    """A file's packed rows. A document that is left out is given as None."""
    end, rows = [] if pack.eos is None else [pack.eos], []
    for start in range(0, len(documents), BUNDLE_ROWS):
        bundle = [each + end for each in documents[start : start + BUNDLE_ROWS] if each is not None]
        for row in fitted(bundle, pack.length, pack.overlong):
            tokens = [(token, number) for number, segment in enumerate(row) for token in segment]
            rows.append(packed_row(tokens, pack.length, pack.pad))
    return rows
