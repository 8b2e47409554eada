"""Gets a `Prepare` ready for workers."""

from typing import NamedTuple

from shmloader.protocol.batches import Code
from shmloader.spec import Prepare


class Shipped(NamedTuple):
    """A `Prepare` as workers get it. `key` names its result, and `code_name` its workers.

    If it `is_traced`, the files and variables that it reads name its result too.
    """

    code: Code
    code_name: str
    key: str
    columns: list[str] | None
    is_traced: bool


def ship(prepare: Prepare) -> Shipped:
    # Only clients that have such a function pay for importing this.
    from .pickling import capture_prepare

    columns = list(prepare.columns or ()) or None
    return Shipped(*capture_prepare(prepare), columns, is_traced=prepare.key is None)
