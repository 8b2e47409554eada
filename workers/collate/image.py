"""The collator of `Image`: blocks keep the encoded bytes, and each batch decodes its own."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from shmloader.errors import DataError, SpecError
from shmloader.order.indices import Integers, Purpose, derive, key_of, starts_of
from shmloader.protocol.recipe import FieldPath, Host, Outputs, Pixels
from shmloader.protocol.requests import Wanted
from shmloader.text import printable, quoted

from ..native.kernels import Bytes
from ..schema.arrays import conform, is_bytes, is_text, storage_type
from ..schema.catalog import Catalog
from .collator import BatchContext, Origins
from .pixels import BadImage, Box, Framing, draws_of

# MERGED:
# Loads the decoder when it is first needed, since Pillow is optional.


_LEAST_VERSION = 12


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


# MERGED:
# The shaper of `Image`: blocks keep the encoded bytes, and each batch decodes its own.


#: An image is found to be bad long after its file was read, so it carries the words for its place.
BLOCK_TYPE = pa.struct([("bytes", pa.large_binary()), ("origin", pa.large_binary())])


class Images:
    def __init__(self, name: str, form: Pixels) -> None:
        self._name, self._form = name, form
        self._framing = Framing((form.height, form.width), form.crop, form.scale, form.flip)

    def for_block(self, column: Any, origins: Origins) -> tuple[Any, Integers | None]:
        places = [f"{origins.file}, row {number}" for number in origins.numbers.tolist()]
        if self._form.title:
            titles = conform(origins.columns[self._form.title], pa.large_string()).to_pylist()
            pairs = zip(places, titles, strict=True)
            places = [f"{place} ({quoted(title)})" if title else place for place, title in pairs]
        # `pa.array` would import pandas.
        texts = [place.encode(errors="backslashreplace") for place in places]
        offsets = starts_of(np.array(list(map(len, texts)), np.int64))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
        origin = pa.Array.from_buffers(pa.large_binary(), len(texts), buffers)
        images = conform(column, pa.large_binary())
        for path in self._form.fallbacks:
            if images.null_count:
                images = images.fill_null(conform(origins.columns[path], pa.large_binary()))
        return pa.StructArray.from_arrays([images, origin], fields=list(BLOCK_TYPE)), None

    def outputs(self, column: Any, setting: BatchContext) -> Outputs:
        return self._form.outputs(self._name, len(column))

    def write(
        self,
        column: Any,
        setting: BatchContext,
        out: Mapping[str, NDArray[Any]],
        mask: NDArray[np.bool_] | None,
    ) -> None:
        decode, start = decoder(), setting.start
        assert start is not None
        key = key_of(Purpose.IMAGES, setting.seed, self._form.view, start.epoch)
        draws = draws_of(derive(key, setting.places.astype(np.uint64) + start.row % 2**64))
        for row, (value, pixels) in enumerate(zip(column.field(0), out[self._name], strict=True)):
            try:
                if not value.is_valid:
                    raise BadImage("is null")
                decode(value.as_py(), functools.partial(self._framing.box, draws[row]), pixels)
            except BadImage as fault:
                pixels[...] = 0
                # A row that only fills a place is a copy, and its original is reported.
                if mask is None or mask[row]:
                    self._report(column.field(1)[row].as_py().decode(), fault, setting)
                    assert mask is not None
                    mask[row] = False

    def _report(self, origin: str, fault: BadImage, setting: BatchContext) -> None:
        text = f"{origin}: the image for {quoted(self._name)} {fault}."
        if not self._form.masks:
            raise DataError(f'{text} Replace it, or pass over it with on_error="mask".') from None
        setting.warn(f"Masking {text}")


# MERGED:
# Finds the encoded bytes of an `Image` in the files' columns.


def with_alternatives(wanted: Wanted, catalogs: Sequence[Catalog]) -> Wanted:
    """`Image("jpg;png")` reads those of its columns that any source has."""
    if not wanted.pixels or ";" not in wanted.sources[0] or catalogs[0].has(wanted.sources[0]):
        return wanted
    given = list(dict.fromkeys(wanted.sources[0].split(";")))
    for catalog in catalogs:
        catalog.require_any(given)
    names = tuple(name for name in given if any(catalog.has(name) for catalog in catalogs))
    for catalog in catalogs:
        catalog.allow_missing(names)
    return replace(wanted, sources=names)


def image_host(catalog: Catalog, name: str, paths: Sequence[FieldPath], form: Pixels) -> Host:
    decoder()
    source, *fallbacks = (_bytes_of(catalog, path) for path in paths)
    form = replace(form, title=_title(catalog, source), fallbacks=tuple(fallbacks))
    return Host(name, source, form)


def _bytes_of(catalog: Catalog, path: FieldPath) -> FieldPath:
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
    if all(path in member.types for member in catalog.members):
        with contextlib.suppress(DataError, SpecError):
            if is_text(catalog.type_of(path)):
                return path
    return ()
