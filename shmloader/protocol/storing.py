"""The requests whose work is kept in a store, and shared with other processes that use it.

Each item names its entry. Unless a request `waits`, the response for an entry that another process
is making is `Busy`, so that the client can get on with the others first.
"""

import os

from shmloader.text import shown

from .batches import Code
from .messages import Message, Record
from .recipe import Recipe, RowRange, StoreSettings


class Busy(Message, frozen=True):
    pass


class Cached(Message, frozen=True):
    """Each item is a `Named` item of `request`; its response is a `CachedResponse`."""

    store: StoreSettings
    request: bytes
    waits: bool = False


class Named(Record, frozen=True):
    name: bytes
    item: bytes


class CachedResponse(Message, frozen=True):
    response: bytes


class Keep(Message, frozen=True):
    """Each item is a `RowRange` whose block is wanted in the store; its response is `Kept`."""

    recipe: Recipe
    waits: bool = False


class Kept(Message, frozen=True):
    pass


class PrepareRows(Message, frozen=True):
    """Each item is a `PrepareInput` for `code`; its response is `Prepared`, `InputLost` or
    `Corrupt`.

    `code_name` is equal for all code that one worker can run. If it `is_traced`, the rows are
    named by what the function read too, and an input's own entry only lists what that was.
    """

    store: StoreSettings
    storage: bytes
    code: Code
    code_name: str
    columns: list[str] | None
    is_traced: bool
    #: As in a `Recipe`, for inputs that come in no order.
    seeks: bool = False
    waits: bool = False


class PrepareInput(Record, frozen=True):
    """Consecutive rows of one file, which `prepare` gets in one call.

    For rows that were lost, `key` is that of their entry and `digest` what they must hash to.
    """

    key: bytes
    ranges: list[RowRange]
    digest: bytes = b""

    @property
    def address(self) -> bytes:
        """Of the converted shard that has the rows; empty if they are read in place."""
        return self.ranges[0].file.entry

    @property
    def place(self) -> str:
        first, last = self.ranges[0], self.ranges[-1]
        rows = f"rows {first.first_row + first.start} to {last.first_row + last.stop - 1}"
        return f"{rows} of {shown(os.fsdecode(first.file.path))}"


class InputLost(Message, frozen=True):
    """The store lacks both an input's prepared rows and the converted shard to make them from."""

    message: str


class Prepared(Message, frozen=True):
    """An entry that is an Arrow file. `digest` is a hash of its columns and values.

    `inputs` is a hash of the files and variables that it was made from, if those were traced.
    """

    size: int
    digest: bytes
    inputs: bytes = b""
