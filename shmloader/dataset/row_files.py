"""Which of a source's files hold its rows, and in which format, as their content shows.

No file of rows is passed over unless `format` names another format, or its name says that it is a
sidecar, which only describes the rows. Files that the source lists by name are always kept.

Two checks need all the files too: that none is a copy of another, and that the members of tar
archives were grouped into the samples that were meant.
"""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from shmloader.errors import DataError, SpecError
from shmloader.protocol import requests
from shmloader.protocol.recipe import File
from shmloader.protocol.requests import Footer, FooterResponse, Listing, NotData, Workers
from shmloader.protocol.steps import Likelihood, SampleGroup, are_halves, is_media
from shmloader.spec.formats import (
    FORMATS,
    Kind,
    format_named,
    formats_of,
    has_extension,
    is_sidecar_name,
    stem_of,
)
from shmloader.text import quoted, redact, shown

#: Stands for ORC, zip archives and all other formats that are not read.
_UNREAD = "other"

#: A sidecar even beside files of its own format.
_METADATA = re.compile(r"metadata|manifest|index|stats", re.IGNORECASE)
#: Sidecars' names that a subject may have too, as `stats.jsonl` has beside `algebra.jsonl`.
_ORDINARY_WORDS = ("index", "stats")
_SUBJECT = re.compile(
    r"index|stats|statistics|summary|schema|dictionary|categories|class|label|mean", re.IGNORECASE
)
_DOCUMENT = re.compile(r"(readme|licen[cs]es?)([-_.].*)?|notice|changelog", re.IGNORECASE)
#: Arrays that describe the others. `labels.npy` is rather a column, and must not vanish.
_STATISTICS = re.compile(r"mean|std|stats|meta(data)?", re.IGNORECASE)
_SIDECAR_FOLDERS = ("meta", "metadata")

#: Small files can be equal by chance, as when each holds one day's few counts. That is assumed
#: of those with very few rows, and of all if more than two are alike: copying makes pairs.
_SMALL_BYTES = 64 << 10
_FEW_ROWS = 8
_MOST_COMPARED, _MOST_SUSPECTS = 4, 32
_END_BYTES = 1 << 10
#: An extension's field name, if any, and its file type: `seg.png`, `png`, `t1.nii.gz`.
_FIELD_AND_TYPE = re.compile(r"(?:(.*?)\.)??([^.]*(?:\.(?:gz|zst|bz2|xz|lz4))?)", re.DOTALL)
_WORD = re.compile(r"[^\W\d][\w-]*")


class _Files:
    """A source's files by their place in its listing."""

    def __init__(self, listing: Listing, responses: Sequence[FooterResponse]) -> None:
        self.responses, self.named = responses, set(listing.named)
        self.paths = [redact(os.fsdecode(file.path)) for file in listing.files]
        self._folders = [path.rpartition("/")[0] for path in self.paths]
        self._top = min(self._folders, key=len, default="")
        if not all(f"{folder}/".startswith(f"{self._top}/") for folder in self._folders):
            self._top = ""
        self.sizes = [file.size for file in listing.files]
        self._all = set(self.paths)
        self._told = [file.read_as and file.read_as.format for file in listing.files]

    def name(self, place: int) -> str:
        return self.paths[place].rpartition("/")[2]

    def stem(self, place: int) -> str:
        return stem_of(self.name(place))

    def suffix(self, place: int) -> str:
        return self.name(place).removeprefix(self.stem(place))

    def size_of(self, by_format: dict[str, list[int]]) -> int:
        return sum(self.sizes[place] for places in by_format.values() for place in places)

    def is_in_metadata_folder(self, place: int) -> bool:
        # The source's own folder may be called `metadata`.
        return self._folders[place].removeprefix(self._top).rpartition("/")[2] in _SIDECAR_FOLDERS

    def is_sidecar(self, place: int) -> bool:
        if place in self.named:
            return False
        # img2dataset writes these three for each shard. The table lists the URLs that it tried.
        shard = self.paths[place].removesuffix(".parquet")
        if self._all.issuperset((f"{shard}.tar", f"{shard}_stats.json")):
            return True
        return self.is_in_metadata_folder(place) or is_sidecar_name(self.name(place))

    def may_be_note(self, place: int) -> bool:
        """Whether nothing but its extension speaks for rows, as with `notes.txt`."""
        response = self.responses[place]
        if place in self.named or not isinstance(response, NotData) or not response.format:
            return False
        return FORMATS[response.format].may_be_sidecar and not response.stray

    def format_of(self, place: int) -> str | None:
        """None for a file that holds no rows."""
        response = self.responses[place]
        if isinstance(response, Footer):
            return response.format
        if not isinstance(response, NotData) or response.is_named_columnar:
            named = format_named(self.name(place), Kind.IN_PLACE)
            return self._told[place] or (named or formats_of(Kind.IN_PLACE)[0]).name
        if place in self.named:
            return response.format or _UNREAD
        if response.format:
            return response.format if response.likelihood >= Likelihood.LISTING else None
        return _UNREAD if response.stray else None


def row_files(
    label: str,
    format: str | None,
    listing: Listing,
    responses: Sequence[FooterResponse],
    *,
    is_picked: bool = False,
) -> tuple[str | None, list[int]]:
    """The format to convert, or None to read in place; and the places of the files to take.

    In place, those include files with no rows, which may serve to explain an error. The files
    are picked if a glob names their extensions.
    """
    files = _Files(listing, responses)
    by_format: dict[str, list[int]] = defaultdict(list)
    for place in range(len(responses)):
        if found := files.format_of(place):
            by_format[found].append(place)
    asked, format = format, format or _only_format(label, files, by_format)
    for included in FORMATS[format].includes if format in FORMATS else ():
        if included in by_format and all(map(files.is_sidecar, by_format.get(format or "", ()))):
            format = included
    if format in FORMATS and FORMATS[format].takes_any_bytes:
        return format, _by_name(label, format, files, bool(asked), bool(asked) and is_picked)
    if format in FORMATS and FORMATS[format].is_converted:
        return format, _to_convert(label, format, files)
    if format == _UNREAD:
        return None, by_format[format]
    if by_format.keys().isdisjoint(_in_place()):
        return None, list(range(len(responses)))
    # Content decides between Parquet and Arrow, so either name serves if there is only the other.
    kept = {format} if format in _in_place() and format in by_format else _in_place()
    others = {place for each in by_format.keys() - kept for place in by_format[each]}
    arrays = by_format.get("npy", ())
    statistics = {place for place in arrays if _STATISTICS.fullmatch(files.stem(place))}
    others |= statistics if len(statistics) < len(arrays) else set()
    skipped = (others | _metadata_tables(files)) - files.named
    return None, [place for place in range(len(responses)) if place not in skipped]


def _in_place() -> set[str]:
    return {format.name for format in formats_of(Kind.IN_PLACE)}


def _title(format: str) -> str:
    return "a format that is not read" if format == _UNREAD else FORMATS[format].title


def _only_format(label: str, files: _Files, by_format: dict[str, list[int]]) -> str | None:
    # An object such as `0007.json` describes the shard of that name.
    shards = {
        files.stem(place)
        for format in by_format.keys() - {_UNREAD}
        if not FORMATS[format].has_json_values
        for place in by_format[format]
    }

    def has_rows(place: int) -> bool:
        response = files.responses[place]
        if isinstance(response, NotData) and not response.is_named_columnar:
            is_description = (
                response.likelihood == Likelihood.LONE_ROW and files.stem(place) in shards
            )
            if place not in files.named and (is_description or not files.sizes[place]):
                return False
        return not files.is_sidecar(place)

    def those(test: Callable[[int], bool]) -> dict[str, list[int]]:
        return {name: own for name, places in by_format.items() if (own := [*filter(test, places)])}

    rows = those(lambda place: has_rows(place) and not files.may_be_note(place))
    if not rows:
        # Beside rows under a sidecar's name, notes count only if they are the larger part.
        rows, notes = those(lambda place: not files.may_be_note(place)), those(has_rows)
        if files.size_of(notes) > files.size_of(rows):
            rows |= notes
    if len(rows) == 1:
        _refuse_captions(label, files, *next(iter(rows.items())))
    is_listed = sum(not files.named.issuperset(places) for places in rows.values()) < 2
    if len(rows) > 1 and rows.keys() <= _in_place() and is_listed:
        return None  # They can be read side by side, and were listed to be.
    if len(rows) < 2:
        return next(iter(rows), None)
    if files.named.intersection(rows.get(_UNREAD, ())):
        return None  # Its own message says what it is.
    formats = [name for name in (*FORMATS, _UNREAD) if name in rows]
    found = [
        f"{_title(name)} ({shown(files.paths[rows[name][0]])}"
        + (f" and {len(rows[name]) - 1:,} more)" if len(rows[name]) > 1 else ")")
        for name in formats
    ]
    calls = [f'Source(..., format="{name}")' for name in formats if name != _UNREAD]
    remedy = f"say which to read, with {' or '.join(calls)}"
    if sum(not files.named.isdisjoint(own) for own in rows.values()) > 1:
        remedy = "give each format a source of its own, in a Mix"
    if _UNREAD in rows:
        response = files.responses[rows[_UNREAD][0]]
        assert isinstance(response, NotData)
        remedy += f". {response.message}"
    raise SpecError(f"{label} has rows in {' and in '.join(found)}; {remedy}")


def _refuse_captions(label: str, files: _Files, format: str, places: list[int]) -> None:
    """Beside photographs or recordings, text is more likely about them than it is the rows."""
    if format == _UNREAD or not FORMATS[format].may_be_sidecar or files.named.issuperset(places):
        return
    media = {files.stem(place) for place, path in enumerate(files.paths) if is_media(path)}
    are_notes = all(map(files.may_be_note, places))
    if media and (are_notes or not media.isdisjoint(map(files.stem, places))):
        raise SpecError(
            f"{label} has images, audio or video beside {_title(format)}, such as "
            f'{shown(files.paths[places[0]])}; say which to read, with Source(..., format="files") '
            f'or Source(..., format="{format}")'
        )


def _metadata_tables(files: _Files) -> set[int]:
    """Files such as `metadata.parquet`, unless they have the columns of the others."""
    schemas = {i: each.schema for i, each in enumerate(files.responses) if isinstance(each, Footer)}
    found = {
        place
        for place in schemas
        if _METADATA.fullmatch(files.stem(place)) or files.is_in_metadata_folder(place)
    }
    of_rows = {schema for place, schema in schemas.items() if place not in found}
    return {place for place in found if of_rows and schemas[place] not in of_rows}


def _start_alike(keys: Sequence[bytes], others: Sequence[bytes]) -> bool:
    """A long first value hides the keys after it."""
    return all(key == other for key, other in zip(keys, others, strict=False))


def _to_convert(label: str, format: str, files: _Files) -> list[int]:
    others = {i: each for i, each in enumerate(files.responses) if isinstance(each, NotData)}
    info = FORMATS[format]
    own = {p: each for p, each in others.items() if each.format in (format, *info.includes)}
    if info.may_be_sidecar:
        own = {place: own[place] for place in _without_sidecars(list(own), files)}
    best = max((each.likelihood for each in own.values()), default=0)
    least = max(Likelihood.LISTING, min(Likelihood.LONE_ROW, best))
    sure = {place for place, each in own.items() if each.likelihood >= least}
    starts = {own[place].first_keys for place in sure} - {()}
    for place, each in own.items():
        if place in sure or place in files.named or not each.first_keys:
            continue
        if not any(_start_alike(each.first_keys, start) for start in starts):
            continue
        if each.likelihood == Likelihood.LISTING and files.stem(place).lower() in _ORDINARY_WORDS:
            sure.add(place)
        elif each.likelihood == Likelihood.OBJECT and not files.is_sidecar(place):
            raise SpecError(
                f"{shown(files.paths[place])} holds one object that starts as the rows of {label} "
                "do. If it is a row, rename it to *.jsonl; if not, leave it out with a glob. Or "
                "list the files to read"
            )
    # A shard that is empty or damaged may show nothing but its name.
    suffixes = {files.suffix(place) for place in sure} - {""}
    unknown = [
        place
        for place, each in others.items()
        if place not in own
        and not each.is_named_columnar
        and (not each.format or FORMATS[each.format].may_be_sidecar)
        and (
            each.named_like_data
            or (each.stray and files.suffix(place) in suffixes and not files.is_sidecar(place))
        )
    ]
    return _at_least_one(label, format, {*files.named, *sure, *(unknown if sure else ())})


def _at_least_one(label: str, format: str, places: set[int]) -> list[int]:
    if not places:
        raise SpecError(
            f"{label} has no {_title(format)}; check the path, or give a glob or list the files",
            code="no_files",
        )
    return sorted(places)


def _by_name(label: str, format: str, files: _Files, is_asked: bool, is_picked: bool) -> list[int]:
    """For a format that any bytes may pass for. If asked for, its files may be called otherwise."""
    own, others, parts = [], [], []
    for place, each in enumerate(files.responses):
        if place in files.named or not _DOCUMENT.fullmatch(files.stem(place)):
            if has_extension(files.name(place), format):
                own.append(place)
            elif is_picked or (isinstance(each, NotData) and not each.format):
                others.append(place)
                if is_picked or (isinstance(each, NotData) and each.named_like_data):
                    parts.append(place)
    kept = _without_sidecars(own, files)
    if is_asked and not is_picked and all(map(files.is_sidecar, kept)):
        kinds = {place: re.sub(r"\d+", "0", files.suffix(place)) for place in others}
        meant = sorted({kinds[place] for place in others if not files.is_sidecar(place)})
        if len(meant) > 1 and not files.named.issuperset(others):
            raise SpecError(
                f"{label} has files that end in {quoted(meant[0])} and in {quoted(meant[1])}; say "
                f"which hold rows with a glob, such as {quoted(f'{label}/**/*{meant[-1]}')}"
            )
        if meant:
            kept, parts = [], [place for place in others if kinds[place] in meant]
    # Plain text has no columns by which a sidecar could be told.
    left_out = sorted(set(own) - set(kept)) if format == "text" and kept else []
    for place in (each for each in left_out if _SUBJECT.fullmatch(files.stem(each))):
        if not is_asked:
            raise SpecError(
                f"{shown(files.paths[place])} may hold rows of {label}, or describe them. To read "
                'it too, give Source(..., format="text"); or leave it out with a glob'
            )
        kept.append(place)
    return _at_least_one(label, format, {*files.named, *kept, *parts})


def _without_sidecars(places: list[int], files: _Files) -> list[int]:
    """A file with a sidecar's name holds rows if it has their columns, or if no other does."""
    keys = {place: getattr(files.responses[place], "first_keys", ()) for place in places}
    starts = {keys[place] for place in places if not files.is_sidecar(place)}
    return [
        place
        for place in places
        if not files.is_sidecar(place) or not starts or (keys[place] and keys[place] in starts)
    ]


def refuse_columns_as_rows(
    listing: requests.Listing, files: Sequence[File], footers: Sequence[requests.Footer]
) -> None:
    """A folder's `x.npy` and `y.npy` are more likely two columns than two shards."""
    named = {listing.files[place].path for place in listing.named}
    by_schema = {
        footer.schema: shown(os.fsdecode(file.path))
        for file, footer in zip(files, footers, strict=True)
        if footer.format == "npy" and any(footer.rows) and file.path not in named
    }
    if len(by_schema) > 1:
        one, other, *_ = by_schema.values()
        raise SpecError(
            f"{one} and {other} have rows of different shapes or dtypes. If they are columns of "
            f'the same rows, use Arrays({{"x": {one!r}, "y": {other!r}}}); if not, list the files',
            code="schema_mismatch",
        )


def refuse_copies(
    workers: Workers,
    listing: requests.Listing,
    files: Sequence[File],
    footers: Sequence[requests.Footer],
    storage: bytes,
) -> None:
    """Refuses files of a folder or glob that are equal, whatever their names.

    `files` are the listed ones, or the entries that they were converted to.
    """
    named = {listing.files[place].path for place in listing.named}
    sizes = {file.path: file.size for file in listing.files}
    small, large = [], []
    for rows, alike in _alike(files, footers):
        if named.issuperset(file.path for file in alike):
            continue
        if sizes[alike[0].path] >= _SMALL_BYTES:
            large.append(alike)
        elif rows >= _FEW_ROWS:
            small.append(alike)
    is_chance = any(len(alike) > 2 for alike in small)
    for alike in large + ([] if is_chance else small):
        equal = alike if alike[0].entry else _with_equal_samples(workers, alike, storage)
        _refuse_unless_named(equal, named)


def refuse_equal_files(workers: Workers, listing: requests.Listing, storage: bytes) -> None:
    """For files that are not yet converted. Many of one size are taken to be written so.

    Among very many files, sizes agree by chance, so only some of those pairs are compared.
    """
    named = {listing.files[place].path for place in listing.named}
    by_size: dict[tuple[object, ...], list[File]] = {}
    for file in listing.files:
        if file.size >= _SMALL_BYTES:
            by_size.setdefault((file.size, file.partition), []).append(file)
    suspects = [
        alike
        for alike in by_size.values()
        if 1 < len(alike) <= _MOST_COMPARED and not named.issuperset(file.path for file in alike)
    ]
    for alike in suspects[:: max(1, len(suspects) // _MOST_SUSPECTS)]:
        if equal := _with_equal_samples(workers, alike, storage, _END_BYTES):
            _refuse_unless_named(_with_equal_samples(workers, equal, storage), named)


def _refuse_unless_named(equal: list[File], named: set[bytes]) -> None:
    if not named.issuperset(file.path for file in equal):
        paths = [shown(os.fsdecode(file.path)) for file in equal]
        more = f" (and {len(paths) - 2:,} more)" if len(paths) > 2 else ""
        raise DataError(
            f"{paths[0]} and {paths[1]}{more} are equal, so their rows would be read twice; "
            "remove one. To repeat rows on purpose, list the files by name"
        )


def _alike(
    files: Sequence[File], footers: Sequence[requests.Footer]
) -> list[tuple[int, list[File]]]:
    """Each set of files with equal metadata, and the rows of one.

    A converted file's first entry stands for it, so that a compressed copy is noticed too.
    """
    firsts: dict[bytes, tuple[File, bytes]] = {}
    rows: dict[bytes, int] = {}
    for file, footer in zip(files, footers, strict=True):
        firsts.setdefault(file.path, (file, footer.digest))
        rows[file.path] = file.first_row + sum(footer.rows)
    groups: dict[tuple[object, ...], list[File]] = {}
    for file, digest in firsts.values():
        content = file.stamp if file.entry else (file.size, digest)
        groups.setdefault((content, rows[file.path], file.partition), []).append(file)
    return [
        (count, alike) for alike in groups.values() if alike[1:] and (count := rows[alike[0].path])
    ]


def _with_equal_samples(
    workers: Workers, alike: list[File], storage: bytes, end_bytes: int = 0
) -> list[File]:
    """A footer's digest covers only a file's end, where different files can agree."""
    tasks = [(f"the comparing of {shown(os.fsdecode(file.path))}", [file]) for file in alike]
    by_digest: dict[bytes, list[File]] = {}
    for file, digest in zip(
        alike, workers.ask(requests.Sample(storage, end_bytes), tasks, bytes), strict=True
    ):
        by_digest.setdefault(digest, []).append(file)
    return next((equal for equal in by_digest.values() if len(equal) > 1), [])


def check_samples(groups: Sequence[tuple[str, SampleGroup]]) -> None:
    """Each group of tar samples comes with the name of its archive.

    A sample's key ends at the first dot of a member's name. So `talk 1.0.mp3` and `talk 1.5.mp3`
    would be one sample, just as `7.left.png` and `7.right.png` are. What tells them apart is that a
    field's name comes back from sample to sample, and a part of a file's name does not.
    """
    _check_halves(groups)
    total, counts = 0, Counter[str]()
    undotted = set[str]()
    for _, group in groups:
        total += group.count
        counts.update(dict.fromkeys(group.extensions, group.count))
        if _fields(group).keys() == {""}:
            undotted.update(group.extensions)
    for archive, group in groups:
        if extension := _part_of_a_name(group, counts, total, undotted):
            raise DataError(
                f"{archive} has a member, {quoted(f'{group.first_key}.{extension}')}, with a dot "
                "in its name. A sample's name ends at the first dot, so this would be the column "
                f"{quoted(extension)} of the sample {quoted(group.first_key)}. Write the archive "
                'again with "_" for each dot but the last, as with '
                "`tar --transform 's/\\./_/g;s/\\(.*\\)_/\\1./'`"
            )


def _fields(group: SampleGroup) -> dict[str, set[str]]:
    """The file types under each field name, and under "" those of none."""
    fields = defaultdict(set)
    for extension in group.extensions:
        match = _FIELD_AND_TYPE.fullmatch(extension)
        assert match is not None
        fields[match[1] or ""].add(match[2])
    return dict(fields)


def _part_of_a_name(
    group: SampleGroup, counts: Counter[str], total: int, undotted: set[str]
) -> str | None:
    """An extension that seems to start within a file's name, if there is one.

    `counts` has the samples that have each extension, of `total`. `undotted` are the extensions of
    the samples that have no further dot.
    """
    fields = _fields(group)
    own_types = fields.pop("", None)
    dotted = [f"{field}.{kind}" for field, kinds in fields.items() for kind in sorted(kinds)]
    if not dotted:
        return None
    most = max(counts[extension] for extension in dotted)
    are_words = all(map(_WORD.fullmatch, fields))
    is_rare = 2 * most <= total or (total == 1 and len(group.extensions) > 1)
    is_unique = most == 1 and total > 1
    if own_types is not None:
        # As `talk 1.mp3` and `talk 1.5.mp3` would be: each field looks like a whole sample.
        is_wrong = all(kinds == own_types for kinds in fields.values()) and (
            is_unique and len(own_types) > 1 if are_words else is_rare
        )
    else:
        stands_out = any(kinds & undotted for kinds in fields.values())
        if are_words:
            is_wrong = (is_rare and stands_out) or (is_unique and len(fields) > 1)
        else:
            is_wrong = is_rare or stands_out
    return dotted[0] if is_wrong else None


def _check_halves(groups: Sequence[tuple[str, SampleGroup]]) -> None:
    """A sample that was cut at an archive's end, or archives that each hold one extension."""
    by_key: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for archive, group in groups:
        for key in (group.first_key, group.last_key):
            by_key[key].setdefault(group.extensions, archive)
    for key, archives in by_key.items():
        for one, other in itertools.combinations(archives, 2):
            if are_halves(one, other):
                raise DataError(
                    f"The members of {quoted(key)} are apart from each other: {quoted(one[0])} is "
                    f"in {archives[one]}, and {quoted(other[0])} in {archives[other]}. Write the "
                    "archives again with each sample's members side by side in one of them"
                )
