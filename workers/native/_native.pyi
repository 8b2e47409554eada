"""The C extension. Each function raises `ValueError` for an address outside its buffers."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

_Buffer = bytes | memoryview | NDArray[Any]

def use_vectors(wanted: bool, /) -> None: ...
def interleave(
    out: _Buffer, record_bytes: int, rows: int, columns: list[tuple[int, Any]], /
) -> None: ...
def gather(
    arena: _Buffer,
    bases: _Buffer,
    codes: _Buffer,
    rows: int,
    record_bytes: int,
    fields: _Buffer,
    out: _Buffer,
    batch_bytes: int,
    sums: _Buffer,
    /,
) -> int: ...
def copy_runs(
    source: _Buffer,
    addresses: _Buffer,
    lengths: _Buffer,
    filler: bytes,
    out: _Buffer,
    sums: _Buffer,
    /,
) -> int: ...
def take_runs(
    source: _Buffer, addresses: _Buffer, sizes: _Buffer, sums: _Buffer, /
) -> bytearray | int: ...
def read_runs(
    fds: _Buffer, offsets: _Buffer, sizes: _Buffer, out: _Buffer, places: _Buffer, /
) -> bool: ...
def shuffle(state: _Buffer, values: _Buffer, /) -> None: ...
def place_runs(
    source: _Buffer, addresses: _Buffer, sizes: _Buffer, out: _Buffer, starts: _Buffer, /
) -> None: ...
def find_byte(memory: _Buffer, byte: int, start: int, out: _Buffer, /) -> int: ...
def sum_lines(memory: _Buffer, sums: _Buffer, /) -> None: ...
def permute(ordinals: _Buffer, sizes: _Buffer, keys: _Buffer, out: _Buffer, /) -> None: ...
def best_rows(sizes: _Buffer, length: int, scratch: _Buffer, out: _Buffer, /) -> None: ...
def find_spans(starts: _Buffer, values: _Buffer, out: _Buffer, /) -> None: ...
def label_runs(
    ids: _Buffer, lengths: _Buffer, id_out: _Buffer, position_out: _Buffer, /
) -> None: ...
def join_texts(page: _Buffer, spans: _Buffer, out: _Buffer, /) -> None: ...
def scan_runs(
    data: _Buffer, bits: int, count: int, wanted: int, out: _Buffer, /
) -> tuple[int, int]: ...
def count_texts(data: _Buffer, /) -> int: ...
def list_chunks(row_group: _Buffer, chunks: _Buffer, /) -> None: ...
def parse_struct(data: _Buffer, /) -> tuple[dict[int, Any], int]: ...
def weigh(
    first: float, step: float, radius: float, limit: int, starts: _Buffer, weights: _Buffer, /
) -> None: ...
def resample(
    pixels: _Buffer,
    width: int,
    row_starts: _Buffer,
    row_weights: _Buffer,
    column_starts: _Buffer,
    column_weights: _Buffer,
    out: _Buffer,
    /,
) -> None: ...
def crop_scan(
    scan: _Buffer,
    tables: _Buffer,
    tiles: _Buffer,
    units_across: int,
    units: tuple[int, int, int, int],
    restart_interval: int,
    /,
) -> bytes | None: ...

class Decoder:
    def __init__(
        self,
        decodings: list[Any],
        chunks: _Buffer,
        rows: int,
        read_bytes: int,
        large_bytes: int,
        read: Callable[[int, int], Any],
        inflate: Callable[[int, Any, int], Any],
        crc: Callable[[Any], int],
        /,
    ) -> None: ...
    def records(self, rows: int, record_bytes: int, out: _Buffer, /) -> None: ...
    def arrays(
        self, enough: int, ends: _Buffer, present: _Buffer, /
    ) -> tuple[int, int, bytearray, bytearray | None, memoryview | None]: ...
