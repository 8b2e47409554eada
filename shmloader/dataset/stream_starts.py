"""Where each segment of a lane starts. That is stored, so a resume need not make earlier ones."""

import msgspec

from shmloader.cache.keys import key_of
from shmloader.errors import DataError
from shmloader.order.streamed import Cursor
from shmloader.protocol import messages
from shmloader.protocol.steps import Note, ShareNotes

from .step import Context

#: A stored start is found by its segment's number, one hexadecimal digit after another.
_DIGITS = [16**power for power in range(6, -1, -1)]


class Starts:
    """The cursors of one lane's segments, in the store."""

    def __init__(self, context: Context, key: bytes) -> None:
        self._context, self._key = context, key

    def last_before(self, position: int) -> Cursor:
        """The last that is stored and starts no later. Any may be missing, at the cost of time."""
        best = Cursor()
        found = [each for each in self._share(dict.fromkeys(_DIGITS)) if each.start <= position]
        for step in (each for each in _DIGITS if found and each <= max(found).number):
            later = self._share(dict.fromkeys(best.number + step * n for n in range(1, 16)))
            best = max([best, *(each for each in later if each.start <= position)])
        return best

    def record(self, cursor: Cursor, holder: Context, label: str) -> None:
        """`holder` keeps those by which `last_before` comes to it, or to the one before it."""
        numbers = {n - n % step for n in (cursor.number - 1, cursor.number) for step in _DIGITS}
        keys = [self._key_of(number) for number in sorted({*numbers, *_DIGITS})]
        holder.store.hold(self._key.hex(), keys)
        if self._share({cursor.number: cursor}) != [cursor]:
            raise DataError(
                f"{label} no longer gives the rows that it gave when this stream was first read, "
                "so positions in it have moved. Restore the files, and make prepare and the filter "
                "depend on their rows alone; or empty the store with `shmloader store --prune 0` "
                "and start afresh",
                code="file_changed",
            )

    def _key_of(self, number: int) -> bytes:
        return key_of(self._key, number)

    def _share(self, cursors: dict[int, Cursor | None]) -> list[Cursor]:
        """Store those that are given, unless they are stored. Gives all that the store has."""
        notes = [
            Note(self._key_of(n), each and messages.encode(each)) for n, each in cursors.items()
        ]
        tasks = [("the reading of a stream's counts", [note]) for note in notes]
        request = ShareNotes(self._context.store.settings)
        found = self._context.workers.ask(request, tasks, bytes | None, remember=False)
        return [msgspec.msgpack.decode(each, type=Cursor) for each in found if each is not None]
