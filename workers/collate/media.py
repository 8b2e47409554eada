"""What the collators of images, audio and video share: a row's file, its draws and its faults.

Blocks keep a row's encoded bytes, or only its path, and each batch decodes its own. So a file that
is named by a path stays where it is. It is opened when its batch is made, some rows ahead if it is
remote, and a decoder reads only the parts that it asks for.
"""

import abc
import collections
import contextlib
import functools
import io
import os
import posixpath
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, ClassVar, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.errors import DataError, SpecError
from shmloader.order.indices import Purpose, derive, key_of, starts_of
from shmloader.protocol.recipe import Array, FieldPath, File, Given, Host, Recipe
from shmloader.protocol.steps import REFERENCES
from shmloader.spec import Media, Output
from shmloader.text import is_remote, is_url, printable, quoted, redact, shown

from .. import monitor
from ..formats.loose import referred_file
from ..schema.arrays import conform, is_bytes, is_text, plain_type, storage_type
from ..schema.catalog import Catalog, Sources
from ..storage.files import look_up, open_file
from ..storage.handle import Handle, name_of
from .collator import BatchContext, Collator, ResolveContext, Resolved, SourceRows
from .pixels import BadMedia, draws_of

#: What a decoder may hold at once. No worker has less by default.
MAX_BYTES = 512 << 20
#: So many remote files are opened ahead, and fetched whole if they are no larger than this.
_FILES_AHEAD = 16
_WHOLE_BYTES = 8 << 20
#: A small local file is read whole too, which spares a decoder hundreds of calls into Python.
_LOCAL_WHOLE_BYTES = 1 << 20
_LOCAL_READ_BYTES = 64 << 10
_REMOTE_READ_BYTES = 1 << 20
#: Its `origin` names the row in words, since a file is found to be bad long after that was read.
#: `folder` is that of the file in which the `path` was found, or the root of a loose file, which
#: has a `reference`.
FIELDS = [(name, pa.large_binary()) for name in ("bytes", "origin", "path", "folder", "reference")]


class MediaRow(NamedTuple):
    """One row to decode. `draws` are its random numbers, each below 2**32."""

    file: IO[bytes]
    draws: Sequence[int]
    fields: Any


class MediaCollator(Collator):
    """A subclass says which arrays it gives, and decodes one row into them."""

    block_type = pa.struct(FIELDS)
    #: The value of `Spec.columns` that it is for.
    kind: ClassVar[type[Media]]

    def __init__(self, output: Host, recipe: Recipe) -> None:
        super().__init__(output, recipe)
        self.value = self.collation.given.value
        self.inputs = dict(self.collation.inputs)
        self._masks, self._storage = recipe.masks, recipe.storage
        # Several outputs of one column draw separately, and those of different columns alike.
        earlier = recipe.collations[: recipe.collations.index(self.collation)]
        values = (each.given.value for each in earlier if each.collator == self.collation.collator)
        column = self.value.source.removesuffix(".bytes")
        self._view = sum(each.source.removesuffix(".bytes") == column for each in values)

    @classmethod
    @abc.abstractmethod
    def declare(cls, name: str, value: Any, context: ResolveContext) -> list[Array]:
        """Its arrays, each with rows first. Raises `SpecError` if a library is missing."""

    @classmethod
    def further_inputs(cls, value: Any, catalog: Catalog) -> dict[str, FieldPath]:
        """The other columns that it reads, by their names in `inputs`."""
        return {}

    @abc.abstractmethod
    def decode(self, row: MediaRow, out: Mapping[str, NDArray[Any]]) -> None:
        """Fill one row of each array. Raises `BadMedia`."""

    @classmethod
    def resolve(cls, name: str, value: Output, context: ResolveContext) -> Resolved | None:
        if not isinstance(value, cls.kind):
            return None
        catalog, names = context.catalog, _alternatives(value.source, context.sources)
        sources = [_content_of(catalog, name, value, catalog.path_of(each)) for each in names]
        further = cls.further_inputs(value, catalog)
        return cls.collated(
            Given.of(name, value),
            [*names, *map(".".join, further.values())],
            sources,
            cls.declare(name, value, context),
            inputs=(*_titles(context.sources, sources[0]).items(), *further.items()),
            is_slow=True,
        )

    def for_block(self, rows: SourceRows) -> tuple[Any, Mapping[str, NDArray[Any]]]:
        count, file = len(rows.numbers), rows.row_range.file
        content = paths = references = pa.nulls(count, pa.large_binary())
        for source in self.sources:
            column = rows.columns[source]
            if is_text(storage_type(plain_type(column.type))):
                paths = _first_present(paths, column)
            elif REFERENCES in file.options:
                references = _first_present(references, column)
            else:
                content = _first_present(content, column)
        if "path" in self.inputs:
            paths = _first_present(paths, rows.columns[self.inputs["path"]])
        titles = rows.columns[self.inputs["key"]] if "key" in self.inputs else paths
        names = conform(titles, pa.large_binary()).to_pylist()
        places = [f"{name_of(file)}, row {number}" for number in rows.numbers.tolist()]
        origins = [
            f"{place} ({quoted(shown(os.fsdecode(name)))})" if name else place
            for place, name in zip(places, names, strict=True)
        ]
        # Blocks may be stored, and the store holds no credentials.
        above, slash, _ = redact(os.fsdecode(file.path)).rpartition("/")
        folder = os.fsencode(above or slash)
        fields = [
            content,
            _binary([origin.encode(errors="backslashreplace") for origin in origins]),
            paths,
            _binary([folder if content.null_count else b""] * count),
            references,
        ]
        return pa.StructArray.from_arrays(fields, fields=[pa.field(*each) for each in FIELDS]), {}

    def write(
        self,
        column: Any,
        batch: BatchContext,
        out: Mapping[str, NDArray[Any]],
        mask: NDArray[np.bool_] | None,
    ) -> None:
        assert batch.start is not None
        key = key_of(Purpose.IMAGES, batch.seed, self._view, batch.start.epoch)
        draws = draws_of(derive(key, batch.places.astype(np.uint64) + batch.start.row % 2**64))
        with contextlib.closing(self._openers(column)) as openers:
            for row, opener in enumerate(openers):
                monitor.still_working()
                own = {each.name: out[each.name][row, ...] for each in self.collation.arrays}
                try:
                    with opener() as file, _faults_of_storage(file):
                        self.decode(MediaRow(file, draws[row], column[row]), own)
                except BadMedia as fault:
                    for array in own.values():
                        array[...] = 0
                    # A row that only fills a place is a copy, and its original is reported.
                    if mask is None or mask[row]:
                        self._report(column[row], fault, batch)
                        assert mask is not None
                        mask[row] = False

    def _report(self, fields: Any, fault: BadMedia, batch: BatchContext) -> None:
        text = f"{self._about(fields)} {fault}."
        if not self._masks:
            remedy = 'Replace it, or pass over it with on_error="mask".'
            raise DataError(f"{text} {remedy}", code="bad_media") from None
        batch.warn(f"Masking {text}")

    def _about(self, fields: Any) -> str:
        return f"{fields['origin'].as_py().decode()}: the {self.kind.NOUN} for {quoted(self.name)}"

    def _openers(self, column: Any) -> Generator[Callable[[], IO[bytes]], None, None]:
        """For each row, a call that gives its open file, or raises `BadMedia`."""
        roots = [self.value.root or "", *map(os.fsdecode, column.field("folder").to_pylist())]
        if not column.field("bytes").null_count or not any(map(is_remote, roots)):
            yield from (functools.partial(self._open, fields) for fields in column)
            return
        ahead = collections.deque[Future[IO[bytes]]]()
        with ThreadPoolExecutor(_FILES_AHEAD) as threads:
            for fields in column:
                ahead.append(threads.submit(self._open, fields))
                if len(ahead) == _FILES_AHEAD:
                    yield ahead.popleft().result
            while ahead:
                yield ahead.popleft().result

    def _open(self, fields: Any) -> IO[bytes]:
        if fields["bytes"].is_valid:
            return io.BytesIO(fields["bytes"].as_py())
        if fields["reference"].is_valid:
            file = referred_file(fields["folder"].as_py(), fields["reference"].as_py())
            return _opened(file, self._storage)
        if not fields["path"].is_valid:
            raise BadMedia("is null")
        name = os.fsdecode(fields["path"].as_py())
        if not (root := self.value.root or os.fsdecode(fields["folder"].as_py())):
            raise SpecError(
                f"{self._about(fields)} is a path in a table in memory, which lies in no folder; "
                f"give {self.kind.__name__}(..., root=...)"
            )
        if (path := below(root, name)) is None:
            # This is no damage, so it is never masked: a wrong root would mask every row.
            raise DataError(
                f"{self._about(fields)} lies outside {shown(root)}, where paths from the data must "
                f"stay; if it is meant to, give {self.kind.__name__}(..., root=...) a folder or "
                "URL that holds it",
                code="unreadable_file",
            )
        return _open_path(path, self._storage)


def below(root: str, name: str) -> str | None:
    """The file that `name` means, if it lies below `root`. It may be relative, or given in full."""
    root, name = (
        unquote(each[7:]) if each.startswith("file://") else each for each in (root, name)
    )
    if "\0" in name:
        return None
    if not is_url(root):
        if is_url(name):
            return None
        real_root, path = os.path.realpath(root), os.path.realpath(os.path.join(root, name))
        return path if os.path.commonpath([real_root, path]) == real_root else None
    is_web = root.lower().startswith(("http:", "https:"))
    root = root.rstrip("/") + "/"
    if is_url(name):
        if not name.startswith(root):
            return None
        name = unquote(name[len(root) :]) if is_web else name[len(root) :]
    # Some servers take a backslash for a slash, and some services decode a name once more.
    parts = posixpath.normpath(name.replace("\\", "/")).split("/")
    if not parts[0] or ".." in unquote("/".join(parts)).replace("\\", "/").split("/"):
        return None
    return root + (quote("/".join(parts)) if is_web else "/".join(parts))


def _open_path(path: str, storage: bytes) -> IO[bytes]:
    found = look_up(path, storage)
    if found is None or found.is_folder:
        fault = "is a folder" if found else "does not exist"
        raise BadMedia(f"{fault}: {shown(path)} (relative paths start at root=)")
    return _opened(File(os.fsencode(path), found.size, found.stamp), storage)


def _opened(file: File, storage: bytes) -> IO[bytes]:
    if not file.size:
        raise BadMedia("is empty")  # So are pipes and devices, which might never end.
    handle = open_file(file, storage)
    if not handle.is_remote and handle.size > _LOCAL_WHOLE_BYTES:
        return io.BufferedReader(_HandleFile(handle), _LOCAL_READ_BYTES)
    if handle.size > _WHOLE_BYTES:
        return io.BufferedReader(_HandleFile(handle), _REMOTE_READ_BYTES)
    with contextlib.closing(handle):
        content = io.BytesIO(handle.read(0, handle.size))
        handle.verify()
    return content


class _HandleFile(io.RawIOBase):
    """A `Handle` as a Python file. After a fault it seems to end: decoders lose exceptions."""

    def __init__(self, handle: Handle) -> None:
        self.handle, self._position = handle, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self.handle.size)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self.handle.size - self._position)
        if size <= 0 or self.handle.failure:
            return 0
        try:
            buffer[:size] = memoryview(self.handle.read(self._position, size)).cast("B")
        except DataError:
            return 0
        self._position += size
        return size

    def close(self) -> None:
        self.handle.close()
        super().close()


@contextlib.contextmanager
def _faults_of_storage(file: IO[bytes]) -> Iterator[None]:
    """A file that could not be read, or has changed, must not pass for a bad or a short one."""
    raw = getattr(file, "raw", None)
    try:
        yield
    finally:
        if isinstance(raw, _HandleFile):
            if raw.handle.failure:
                raise raw.handle.failure from None
            raw.handle.verify()


def needs_extra(kind: type[Media], libraries: str, extra: str) -> SpecError:
    return SpecError(
        f"{kind.__name__} needs {libraries} where the workers run; install the extra with "
        f'pip install "shmloader[{extra}]"'
    )


def _alternatives(source: str, sources: Sources) -> list[str]:
    """`Image("jpg;png")` reads those of its columns that any source has."""
    if ";" not in source or sources.first.has(source):
        return [source]
    given = list(dict.fromkeys(source.split(";")))
    for catalog in sources.catalogs:
        catalog.require_any(given)
    names = [name for name in given if any(catalog.has(name) for catalog in sources.catalogs)]
    for catalog in sources.catalogs:
        catalog.allow_missing(names)
    return names


def _content_of(catalog: Catalog, name: str, value: Media, path: FieldPath) -> FieldPath:
    """The column or field that has the bytes, or else the paths."""
    catalog.require_type(path, f"the output {quoted(name)}")
    source, kind = path, storage_type(catalog.type_of(path))
    whole = kind
    if pa.types.is_struct(whole):
        for field in ("path", "bytes"):
            if whole.get_field_index(field) >= 0:
                source, kind = (*path, field), storage_type(whole.field(field).type)
    if not (is_text(kind) or is_bytes(kind) or pa.types.is_null(kind)):
        raise SpecError(
            f"Column {quoted('.'.join(path))} is {printable(str(whole))}, but "
            f"{type(value).__name__} needs encoded files; name a column of bytes or of paths, or a "
            'struct with a field "bytes" or "path"'
        )
    return source


def _titles(sources: Sources, source: FieldPath) -> dict[str, FieldPath]:
    """The "path" beside bytes, in Hugging Face's structs and loose files, or a tar sample's key."""
    role, path = (
        ("path", (*source[:-1], "path")) if source[-1] == "bytes" else ("key", ("__key__",))
    )
    with contextlib.suppress(DataError, SpecError):
        kinds = [each.type_of(path) for each in sources.catalogs if each.holders(path)]
        if any(map(is_text, kinds)) and all(is_text(k) or pa.types.is_null(k) for k in kinds):
            return {role: path}
    return {}


def _first_present(found: Any, column: Any) -> Any:
    if not found.null_count:
        return found
    values = conform(column, pa.large_binary())
    return values if found.null_count == len(found) else found.fill_null(values)


def _binary(values: list[bytes]) -> Any:
    """`pa.array` would import pandas."""
    offsets = starts_of(np.array(list(map(len, values)), np.int64))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)
