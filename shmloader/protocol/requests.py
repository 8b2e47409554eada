"""The requests by which a client has workers build its dataset, and their responses.

In order: `ListFiles` for each source, `ReadFooters` for each file, one `Resolve`, `Count` for each
range if there is a filter or packing, and `Probe` for a stand-in row if errors are masked.
`LookUp` comes first for a list of URLs. `Screen` and `Diagnose` serve `shmloader inspect`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from msgspec.structs import replace

from shmloader.names import Number
from shmloader.spec import Pack

from .messages import Message, Record
from .recipe import FieldPath, File, Given, GroupRule, Recipe, SeriesRule, SubsetRule
from .steps import Convert, Likelihood, ShareNotes
from .storing import Cached, Keep, PrepareRows


class LookUp(Message, frozen=True):
    """Each item is a URL; its response is a `File`, or None if it names no single file."""

    storage: bytes


class ListFiles(Message, frozen=True):
    """Each item is a list of paths, encoded as the OS's; its response is a `Listing`.

    Files whose partition cannot pass `filter` are left out. `known` have been looked up already.
    """

    folder: bytes
    filter: bytes
    storage: bytes
    known: tuple[File, ...] = ()
    #: The `Source`'s.
    format: str | None = None
    split: str | None = None
    version: int | None = None
    config: str | None = None
    #: The `Spec`'s filter, even where it cannot rule files out.
    later_filter: bytes = b""

    #: For `format="files"`. If any kinds of `media` are decoded, only such files are rows.
    media: tuple[str, ...] = ()
    finds_classes: bool = True
    #: Leaves `Thumbs.db` and the like in, as release 0.2.0 did.
    keeps_strays: bool = False


class Listing(Record, frozen=True):
    """`named` indexes the files that the user named; `partitions` types each Hive column."""

    files: list[File]
    named: list[int]
    partitions: dict[str, str]
    #: For `format="files"`: the folder below which each file is named.
    roots: tuple[bytes, ...] = ()
    #: For each table: how to read the same version again.
    pins: tuple[str, ...] = ()
    #: If release 0.2.0 read other files: how to load a state that it saved.
    state_advice: str = ""
    #: By path: the folders that tell a file from others of its name, for splits.
    folders: dict[bytes, bytes] = {}  # noqa: RUF012

    #: For loose files: the class folder of each, or ""; the classes of each split beside this
    #: one; and what kept some of those from being listed. The client adds the `labels`.
    class_folders: tuple[str, ...] = ()
    classes: tuple[tuple[str, ...], ...] = ()
    unlisted: str = ""
    labels: tuple[int | None, ...] = ()

    def only(self, indexes: list[int]) -> "Listing":
        """With only these of its files, which are not loose ones."""
        named = set(self.named)
        kept = [new for new, index in enumerate(indexes) if index in named]
        return replace(self, files=[self.files[index] for index in indexes], named=kept)


class ReadFooters(Message, frozen=True):
    """Each item is a `File`; its response is a `Footer`, a `NotData` or a `Corrupt`."""

    storage: bytes


class JsonFooter(Record, frozen=True):
    """What a shard of JSON values counts as, where its entry does not say: see `JsonShard`.

    `size`, `stamp` and `group_bytes` are those of its whole table as a plain Arrow file, or empty.
    `changed` are the nested columns and fields that it holds as JSON, as their types change them.
    """

    size: int
    stamp: str
    changed: list[FieldPath]
    group_bytes: list[int]


class Footer(Message, frozen=True):
    """A file's row groups. `schema` and `digest` are hashes of its columns and its content.

    `measures` holds, for each row group and each leaf of no fixed size, its values and its bytes.
    `group_sizes` holds, for each row group, the decoded bytes of all columns and its `RangeLimits`.
    `plain` has the name, dtype and row shape of each `PlainColumn` of a user's local file.
    """

    schema: bytes
    digest: bytes
    etag: str
    rows: list[int]
    measures: list[int]
    lacks_end: bool = False
    json: JsonFooter | None = None
    format: str = "parquet"
    group_sizes: tuple[int, ...] = ()
    plain: tuple[tuple[str, str, tuple[int, ...]], ...] = ()


class Sample(Message, frozen=True):
    """Each item is a `File`; its response is a hash of ranges from all over it, or of its end."""

    storage: bytes
    end_bytes: int = 0


class NotData(Message, frozen=True):
    """Neither Parquet nor Arrow. A `stray` holds rows in another format; a sidecar holds none."""

    message: str
    named_like_data: bool
    stray: bool
    is_named_columnar: bool = False
    #: The format in which it can be converted, if any.
    format: str = ""
    likelihood: Likelihood = Likelihood.DESCRIPTION
    is_divisible: bool = False
    #: Of JSON text.
    first_keys: tuple[bytes, ...] = ()


class Corrupt(Message, frozen=True):
    message: str


FooterResponse: TypeAlias = Footer | NotData | Corrupt


class SchemaGroup(Record, frozen=True):
    """The files of a source that have one schema, and the first of them that has rows.

    `lengths` holds, for each leaf of no fixed size, its values a row if all row groups agree on
    that, else -1.
    """

    file: File
    digest: bytes
    etag: str
    group: int | None
    lengths: list[int]
    #: Those of `JsonFooter.changed` in any of the files.
    changed: tuple[FieldPath, ...] = ()


class IndexedFile(Record, frozen=True):
    """`digest` and `etag` are those of its footer."""

    file: File
    digest: bytes
    etag: str


class SourceSchemas(Record, frozen=True):
    """`partitions` gives each Hive column's Arrow type, by name, and with a filter `texts` gives
    its values. If schemas differ, `files` lists the files of each schema_group that have rows.
    """

    label: str
    schema_groups: list[SchemaGroup]
    partitions: dict[str, str]
    texts: tuple[tuple[str, tuple[str, ...]], ...] = ()
    files: tuple[list[IndexedFile], ...] = ()
    #: Then `prepare` has chosen the columns, and a partition is delivered only if it is named.
    is_prepared: bool = False


class Resolve(Message, frozen=True):
    """The one item is a list of `SourceSchemas`; its response is a `Resolution`."""

    columns: list[Given] | None
    fill: Number | None
    filter: bytes
    pack: Pack | None
    masks: bool
    storage: bytes
    #: Its `by` is still a name, alone in a path.
    subset: SubsetRule | None = None
    balance: str | None = None
    #: Its `sources` are still names too.
    buckets: GroupRule | None = None
    #: So many of the sources have a weight from the start, and alone decide the recipe.
    first_sources: int | None = None
    has_transform: bool = False
    #: Its paths are still names too.
    series: SeriesRule | None = None


class Sizing(Record, frozen=True):
    """Estimated bytes of a schema group's host columns or documents: so many a row, and a weight
    for each of a row group's `Footer.measures`."""

    row_bytes: int
    weights: list[int]


class Describe(Message, frozen=True):
    """Each item is a `SchemaGroup`; its response is a `Description`."""

    storage: bytes


class Description(Record, frozen=True):
    """A schema group's columns, and the `sizing` of them all.

    `paths` has the fields inside lists too, and `pandas_ranges` an index kept in the metadata.
    """

    names: list[str]
    sizing: Sizing
    paths: list[FieldPath]
    pandas_ranges: list[str]


class Resolution(Record, frozen=True):
    """`sizings` is by source, then schema group. `host_types` describes the host outputs.

    The recipe lacks the request's `filter` and `storage`, which must not get into a store.
    """

    recipe: Recipe
    sizings: list[list[Sizing]]
    host_types: dict[str, str]
    #: The outputs of the first stage that are JSON because structs would change their objects.
    json_outputs: tuple[str, ...]
    subset: SubsetRule | None = None
    #: The sources' columns of lists that a `Pack` leaves out.
    unread_lists: tuple[str, ...] = ()
    series: SeriesRule | None = None


class Count(Message, frozen=True):
    """Each item is a `RowRange`; its response is a `Counted` or a `Corrupt`.

    Counts that are taken from footers say nothing of damage, which masking must know of.
    """

    recipe: Recipe
    trusts_footers: bool = False


class GroupCounts(Record, frozen=True):
    """The groups that a range has, in order: their buckets, balanced values and int64 items.

    `sequence` is each row's bucket, as uint16, compressed.
    """

    buckets: list[int]
    values: list[int | str | None]
    counts: bytes
    sequence: bytes = b""


class Counted(Message, frozen=True):
    """What is left after the filter. `checksum` adds up over ranges, and tells which rows."""

    rows: int
    items: int
    checksum: int
    group_counts: GroupCounts | None = None
    #: For each of a range's `parts`. Then `rows` are packed rows, and `items` the tokens in them.
    parts: tuple["Counted | Corrupt", ...] = ()


CountResponse: TypeAlias = Counted | Corrupt


class ReadKeys(Message, frozen=True):
    """Each item is a `RowRange`; its response is `SeriesKeys` or `Corrupt`.

    That lists the range's series. With a `step`, it lists each so many of its sorted rows instead.
    """

    recipe: Recipe
    by: tuple[FieldPath, ...]
    time: FieldPath
    step: int


class SeriesKeys(Message, frozen=True):
    """Groups of rows, with their int64 `counts`. See `workers/blocks/series.py` for keys.

    Attributes:
        keys: Of `key_bytes` each: a series' name; or the key of a step's first row, and its last's.
        is_in_order: Whether each series is in one piece and in order. They then come as stored.
        first_time, last_time: Those of the range's first and last row.
    """

    keys: bytes
    key_bytes: int
    counts: bytes
    is_in_order: bool = False
    first_time: bytes = b""
    last_time: bytes = b""


class Probe(Message, frozen=True):
    """Each item is a `RowRange`, which is decoded and thrown away; its response says how it is
    corrupt, and is empty if it is not.
    """

    recipe: Recipe


class Bounds(Message, frozen=True):
    """Each item is a `RowRange`. Its response is, for each path, the least and the greatest value
    of its row group, if statistics give them as integers, text or times, which come as text."""

    storage: bytes
    paths: list[FieldPath]


class Screen(Message, frozen=True):
    """Each item is a `RowRange`; its response labels each fault that its metadata makes likely."""

    recipe: Recipe


class Diagnose(Message, frozen=True):
    """Each item is a `RowRange`, which is decoded; its response is a `Diagnosis`.

    `measured` names the host outputs whose longest list is wanted.
    """

    recipe: Recipe
    narrows: bool
    measured: list[str]


class Finding(Record, frozen=True):
    """`output` is empty if the whole range is at fault. `longest` is its longest list seen."""

    output: str
    kind: str
    message: str
    longest: int = 0


class Diagnosis(Record, frozen=True):
    """`block_bytes` is what the range decodes to, or 0 if it does not."""

    findings: list[Finding]
    block_bytes: int = 0


class Digest(Message, frozen=True):
    """Each item is the `RowRange`s of a prepared entry; its response hashes the rows they keep."""


Request: TypeAlias = (
    LookUp
    | ListFiles
    | ReadFooters
    | Sample
    | Describe
    | Resolve
    | Count
    | ReadKeys
    | Probe
    | Bounds
    | Screen
    | Diagnose
    | Digest
    | Cached
    | Keep
    | PrepareRows
    | Convert
    | ShareNotes
)


#: Tasks: each has a label, for messages, and the items that the request is about.
Tasks = Sequence[tuple[str, Sequence[Any]]]


class Workers(Protocol):
    @property
    def count(self) -> int:
        """How many tasks run at once."""

    @property
    def memory_bytes(self) -> int:
        """The pool's budget of shared memory."""

    def ask(
        self,
        request: Request,
        tasks: Tasks,
        response_type: Any,
        *,
        activity: str = "",
        remember: bool = True,
        if_aborted: Callable[[Any], Any] | None = None,
    ) -> list[Any]:
        """The response for each item, in order.

        Args:
            activity: What a progress bar calls the work. Without it, none is shown.
            remember: Whether the pool may give responses that it has given before.
            if_aborted: Gives the response for an item over which native code aborts every worker.
        """

    def warn(self, text: str) -> None:
        """Tell the user, once."""
