"""The collator of `Image`: blocks keep the encoded bytes, and each batch decodes its own."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shmloader.errors import DataError, SpecError
from shmloader.order.indices import Purpose, derive, key_of, starts_of
from shmloader.protocol.recipe import ROWS, Array, FieldPath, Given, Host, Recipe
from shmloader.spec import Image, Output
from shmloader.text import printable, quoted

from ..native.kernels import Bytes
from ..schema.arrays import conform, is_bytes, is_text, storage_type
from ..schema.catalog import Catalog, Sources
from ..storage.handle import name_of
from .collator import BatchContext, Collator, ResolveContext, Resolved, SourceRows
from .pixels import BadImage, Box, Framing, draws_of

_LEAST_VERSION = 12


class ImageCollator(Collator):
    #: An image is found to be bad long after its file was read, so it carries its place in words.
    block_type = pa.struct([("bytes", pa.large_binary()), ("origin", pa.large_binary())])

    def __init__(self, output: Host, recipe: Recipe) -> None:
        super().__init__(output, recipe)
        image: Image = self.collation.given.value
        self._framing = Framing(_sides(image), image.crop, image.scale, image.flip)
        self._masks, self._title = recipe.masks, dict(self.collation.inputs).get("title")
        # Each output of one column has draws of its own.
        earlier = recipe.host[: recipe.host.index(output)]
        images = [e.collation.given.value for e in earlier if e.collation and e.collation.is_slow]
        column = image.source.removesuffix(".bytes")
        self._view = sum(each.source.removesuffix(".bytes") == column for each in images)

    @classmethod
    def resolve(cls, name: str, value: Output, context: ResolveContext) -> Resolved | None:
        if not isinstance(value, Image):
            return None
        catalog, names = context.catalog, _alternatives(value.source, context.sources)
        paths = [_bytes_of(catalog, name, catalog.path_of(each)) for each in names]
        decoder()
        title = _title(catalog, paths[0])
        arrays = [Array(name, "uint8", (ROWS, *_sides(value), 3))]
        inputs = (("title", title),) if title else ()
        return cls.collated(
            Given.of(name, value), names, paths, arrays, inputs=inputs, is_slow=True
        )

    def for_block(self, rows: SourceRows) -> tuple[Any, Mapping[str, NDArray[Any]]]:
        file = name_of(rows.row_range.file)
        places = [f"{file}, row {number}" for number in rows.numbers.tolist()]
        if self._title:
            titles = conform(rows.columns[self._title], pa.large_string()).to_pylist()
            pairs = zip(places, titles, strict=True)
            places = [f"{place} ({quoted(title)})" if title else place for place, title in pairs]
        # `pa.array` would import pandas.
        texts = [place.encode(errors="backslashreplace") for place in places]
        offsets = starts_of(np.array(list(map(len, texts)), np.int64))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
        origin = pa.Array.from_buffers(pa.large_binary(), len(texts), buffers)
        images = conform(rows.columns[self.sources[0]], pa.large_binary())
        for path in self.sources[1:]:
            if images.null_count:
                images = images.fill_null(conform(rows.columns[path], pa.large_binary()))
        return pa.StructArray.from_arrays([images, origin], fields=list(self.block_type)), {}

    def write(
        self,
        column: Any,
        batch: BatchContext,
        out: Mapping[str, NDArray[Any]],
        mask: NDArray[np.bool_] | None,
    ) -> None:
        decode, start = decoder(), batch.start
        assert start is not None
        key = key_of(Purpose.IMAGES, batch.seed, self._view, start.epoch)
        draws = draws_of(derive(key, batch.places.astype(np.uint64) + start.row % 2**64))
        for row, (value, pixels) in enumerate(zip(column.field(0), out[self.name], strict=True)):
            try:
                if not value.is_valid:
                    raise BadImage("is null")
                decode(value.as_py(), functools.partial(self._framing.box, draws[row]), pixels)
            except BadImage as fault:
                pixels[...] = 0
                # A row that only fills a place is a copy, and its original is reported.
                if mask is None or mask[row]:
                    self._report(column.field(1)[row].as_py().decode(), fault, batch)
                    assert mask is not None
                    mask[row] = False

    def _report(self, origin: str, fault: BadImage, batch: BatchContext) -> None:
        text = f"{origin}: the image for {quoted(self.name)} {fault}."
        if not self._masks:
            raise DataError(
                f'{text} Replace it, or pass over it with on_error="mask".', code="bad_image"
            ) from None
        batch.warn(f"Masking {text}")


def _sides(image: Image) -> tuple[int, int]:
    height, width = (image.size,) * 2 if isinstance(image.size, int) else image.size
    return height, width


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


def _bytes_of(catalog: Catalog, name: str, path: FieldPath) -> FieldPath:
    catalog.require_type(path, f"the output {quoted(name)}")
    whole = storage_type(catalog.type_of(path))
    source, kind = path, whole
    if pa.types.is_struct(whole) and whole.get_field_index("bytes") >= 0:
        source, kind = (*path, "bytes"), storage_type(whole.field("bytes").type)
    if is_text(kind) or not (is_bytes(kind) or pa.types.is_null(kind)):
        remedy = 'name a binary column, or a struct with a field "bytes"'
        if is_text(kind):
            remedy += '; for a folder of image files, use Source(folder, format="files")'
        raise SpecError(
            f"Column {quoted('.'.join(path))} is {printable(str(whole))}, but Image needs the "
            f"bytes of encoded images; {remedy}"
        )
    return source


def _title(catalog: Catalog, source: FieldPath) -> FieldPath:
    """The column that names each image, in Hugging Face's structs, loose files and WebDataset."""
    path = (*source[:-1], "path") if source[-1] == "bytes" else ("__key__",)
    if all(path in files.types for files in catalog.schemas):
        with contextlib.suppress(DataError, SpecError):
            if is_text(catalog.type_of(path)):
                return path
    return ()


def decoder() -> Callable[[bytes, Callable[[int, int], Box[float]], Bytes], None]:
    """`decode.decode`, or an error that says what to install."""
    try:
        import PIL

        from .pillow import decode
    except ImportError:
        pass
    else:
        if int(PIL.__version__.partition(".")[0]) >= _LEAST_VERSION:
            return decode
    raise SpecError(
        f"Image needs Pillow {_LEAST_VERSION} or later where the workers run; install it with "
        'pip install "shmloader[image]"'
    )
