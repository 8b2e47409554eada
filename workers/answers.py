"""Answers the questions by which a client indexes its data."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import numpy as np

from shmloader.errors import DataError
from shmloader.ipc import messages, queries
from shmloader.ipc.recipe import File, Piece
from shmloader.text import is_url

from . import formats
from .decode import Decoder, document_lengths
from .examine import Examiner, suspicions
from .listing import list_files
from .resolve import resolve
from .rows import RowReader
from .stages import stage
from .storage import Corruption, open_file

_T = TypeVar("_T")
_REMOTE_THREADS = 16
_question = msgspec.msgpack.Decoder(queries.Question)


def answer(query: messages.Query) -> list[bytes]:
    def each(kind: type[_T]) -> list[_T]:
        return list(map(msgspec.msgpack.Decoder(kind).decode, query.items))

    results: list[Any]
    match question := _question.decode(query.question):
        case queries.ListFiles():
            with stage("read"):
                results = [_listing(question, paths) for paths in each(list[bytes])]
        case queries.ReadFooters():
            with stage("read"):
                results = _footers(each(File), question.storage)
        case queries.Resolve():
            results = [resolve(question, sources) for sources in each(list[queries.SourceSchemas])]
        case queries.Count():
            tokens = question.recipe.tokens
            reader = RowReader(question.recipe, [tokens.source] if tokens else [])
            results = _over(each(Piece), lambda piece: _count(question, reader, piece), reader)
        case queries.Screen():
            with stage("read"):
                results = [suspicions(question.recipe, piece) for piece in each(Piece)]
        case queries.Diagnose():
            examiner = Examiner(question)
            results = _over(each(Piece), examiner.diagnose, examiner)
        case _:
            decoder = Decoder(question.recipe)
            results = _over(each(Piece), lambda piece: _probe(decoder, piece), decoder)
    return list(map(messages.encode, results))


def _over(
    pieces: list[Piece], work: Callable[[Piece], _T], reader: RowReader | Decoder | Examiner
) -> list[_T]:
    try:
        with stage("decode"):
            return list(map(work, pieces))
    finally:
        reader.close()


def _listing(question: queries.ListFiles, paths: list[bytes]) -> queries.Listing:
    folder = os.fsdecode(question.folder)
    listing = list_files(list(map(os.fsdecode, paths)), folder, question.storage)
    if not question.filter or not listing.partitions:
        return listing
    from .filtering import possible_files

    possible = possible_files(question.filter, listing.files, listing.partitions)
    if not any(ok and file.partition for ok, file in zip(possible, listing.files, strict=True)):
        return listing  # Their footers are still needed, for the columns.
    kept = {old: new for new, old in enumerate(i for i, ok in enumerate(possible) if ok)}
    return msgspec.structs.replace(
        listing,
        files=[listing.files[index] for index in kept],
        named=[kept[index] for index in listing.named if index in kept],
    )


def _footers(files: list[File], storage: bytes) -> list[queries.FooterAnswer]:
    def footer(file: File) -> queries.FooterAnswer:
        handle = open_file(file, storage)
        try:
            shard = formats.identify(handle, file)
            if isinstance(shard, queries.NotData):
                return shard
            with formats.reading(handle):
                measures = shard.measures(handle)
                if not all(0 <= number < 2**48 for number in (*shard.rows, *measures)):
                    raise Corruption("its metadata has impossible sizes")
            return queries.Footer(
                shard.layout.digest, shard.digest, handle.etag, shard.rows, measures, shard.warning
            )
        except Corruption as error:
            return queries.Corrupt(str(error))
        finally:
            handle.close()

    if not any(is_url(os.fsdecode(file.path)) for file in (files[0], files[-1])):
        return list(map(footer, files))
    with ThreadPoolExecutor(_REMOTE_THREADS) as threads:
        return list(threads.map(footer, files))


def _count(question: queries.Count, reader: RowReader, piece: Piece) -> queries.CountAnswer:
    recipe = question.recipe
    rows = items = checksum = 0
    if reader.filter is not None:
        handle, shard = formats.open_indexed(piece.file, piece.digest, piece.etag, recipe.storage)
        formats.remember(piece.file, recipe.storage, handle, shard)
        handle.close()
        if reader.filter.rules_out(piece.file, shard, piece.group):
            return queries.Counted(0, 0, 0)
    try:
        for chunk in reader.chunks(piece):
            rows += len(chunk.numbers)
            checksum += _checksum(chunk.numbers) if reader.filter else 0
            if recipe.tokens is None:
                items = rows
            else:
                lengths, ends, _ = document_lengths(chunk, recipe.tokens)
                items += int(lengths.sum() + ends.sum())
    except Corruption as error:
        return queries.Corrupt(str(error))
    return queries.Counted(rows, items, checksum % 2**64)


def _checksum(numbers: np.ndarray[Any, Any]) -> int:
    """A sum of hashed row numbers. Saved states depend on it."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xD6E8FEB86659FD93)
    return int((mixed ^ (mixed >> np.uint64(29))).sum(dtype=np.uint64))


def _probe(decoder: Decoder, piece: Piece) -> queries.Probed:
    try:
        decoder.check(piece)
    except DataError as error:
        return queries.Probed(str(error), isinstance(error, Corruption))
    return queries.Probed("", False)
