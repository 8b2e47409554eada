"""One rank's stream: the samplers that a `Spec` implies, the job that suits the ranks and lanes,
and each batch by index."""

import dataclasses
import itertools
import math
import sys
from fractions import Fraction
from typing import Any, TypeVar

from shmloader.dataset.count import window_bytes
from shmloader.dataset.dataset import Dataset, SourceRanges
from shmloader.dataset.source import label_of
from shmloader.dtypes import dtype_of
from shmloader.errors import SpecError, TransformError
from shmloader.order import mixing
from shmloader.order.batches import BatchSampler, Endless, Epochs
from shmloader.order.buckets import BucketSampler
from shmloader.order.groups import GlobalShuffle, Groups, GroupSampler, GroupWindows
from shmloader.order.sampler import Sampler, Settings
from shmloader.order.streamed import StreamedSampler
from shmloader.order.windows import window_sampler
from shmloader.protocol.batches import BatchLayout, Code
from shmloader.spec import (
    Mix,
    Spec,
    batch_sizes,
    given_lanes,
    listed_sources,
    mix_of,
    named_columns,
)
from shmloader.text import quoted

from . import ranks
from .job import Job
from .outputs import Batch, NumpyOutput, Split, marked
from .ring import Bytes, Reader
from .session import Session

_MOST_KINDS = 1 << 16

_T = TypeVar("_T")


def make_sampler(spec: Spec, dataset: Dataset, lanes: int) -> BatchSampler:
    sizes, quotas = _changes(batch_sizes(spec)), _changes(_quotas(mix_of(spec)))
    settings = Settings(
        batch_size=sizes[0][1],
        lanes=lanes,
        shuffle=spec.shuffle,
        seed=spec.seed,
        window_bytes=window_bytes(spec, is_released=dataset.is_released),
        remainder=spec.remainder,
        pack_length=spec.pack.length if spec.pack and spec.pack.split else None,
        steps_per_epoch=spec.steps_per_epoch,
        quotas=quotas[0][1],
        later_sizes=sizes[1:],
        later_quotas=quotas[1:],
        is_released=dataset.is_released,
    )
    if spec.steps_per_epoch is not None or spec.balance is not None or len(dataset.sources) > 1:
        _check_none_empty(dataset)
        steps = spec.steps_per_epoch or _steps_of_first_pass(spec, dataset, settings)
        settings = dataclasses.replace(settings, steps_per_epoch=steps)
    sources = [source_sampler(spec, each, settings, n) for n, each in enumerate(dataset.sources)]
    grouped = [source for source in sources if isinstance(source, GroupSampler)]
    if spec.buckets is not None and grouped and grouped[0].groups.buckets:
        return BucketSampler(grouped, settings, spec.buckets.lengths, spec.buckets.batch_sizes)
    return Endless(sources, settings) if settings.is_endless else Epochs(sources[0], settings)


def source_sampler(spec: Spec, source: SourceRanges, settings: Settings, number: int) -> Sampler:
    manifest, groups = source.manifest, source.grouping
    if source.stream is not None:
        return StreamedSampler(source.stream.find, source.stream.estimate, settings, number)
    if spec.shuffle == "global":
        return GlobalShuffle(manifest, settings, number, groups or Groups.whole(manifest))
    if groups is not None:
        return GroupWindows(manifest, settings, number, groups, _sizes(spec, settings.batch_size))
    return window_sampler(manifest, settings, number)


def _sizes(spec: Spec, batch_size: int) -> list[int]:
    """The rows of a full batch; with buckets, of each one's."""
    return spec.buckets.batch_sizes(batch_size) if spec.buckets else [batch_size]


def _check_none_empty(dataset: Dataset) -> None:
    for source in dataset.sources:
        if not len(source.manifest) and not (source.missing or source.stream):
            selects = dataset.recipe.selects or source.metadata.drops_rows
            empty = "empty after the filter" if selects else "empty"
            raise SpecError(
                f"{source.metadata.label} is {empty}, so it cannot feed an endless stream; "
                "remove it or give it data"
            )


def _steps_of_first_pass(spec: Spec, dataset: Dataset, settings: Settings) -> int:
    """The full batches of an endless stream until a source has given as many rows as it has."""
    sizes, total = _sizes(spec, settings.batch_size), sum(settings.quotas)
    batches_a_row, ends = Fraction(0), []
    for source, quota in zip(dataset.sources, settings.quotas, strict=True):
        part, groups = Fraction(quota, total), source.grouping
        weights = groups.bucket_weights if groups and groups.buckets else {0: Fraction(1)}
        batches_a_row += part * sum(weight / sizes[bucket] for bucket, weight in weights.items())
        rows = int(source.manifest.items.sum()) // settings.row_items
        ends.append((rows / part, rows, source.metadata.label))
    drawn, rows, label = min(ends)
    if not (steps := int(drawn * batches_a_row)):
        raise SpecError(
            f"The {rows} rows of {label} do not last for one batch of {settings.batch_size}; say "
            "how long an epoch is with steps_per_epoch",
            code="no_batches",
        )
    return steps


def _quotas(mix: Mix) -> dict[int, tuple[int, ...]]:
    """Each stage's quotas by the sources' numbers, up to the last source that has one."""
    if mix.is_joined:
        return {0: (1,)}
    places, found = list(mix.beginnings), {}
    for start, weights in mix.schedule.items():
        given = {number: weights[place] for number, place in enumerate(places) if weights[place]}
        quotas = dict(zip(given, mixing.quotas(list(given.values())), strict=True))
        found[start] = tuple(quotas.get(number, 0) for number in range(max(quotas) + 1))
    return found


def _changes(schedule: dict[int, _T]) -> tuple[tuple[int, _T], ...]:
    """An entry that repeats the one before it changes nothing, so states do not hold it."""
    runs = itertools.groupby(schedule.items(), lambda entry: entry[1])
    return tuple(next(entries) for _, entries in runs)


def sources_progress(spec: Spec, order: BatchSampler, index: int) -> list[dict[str, Any]]:
    """In the order in which the sources were given, over all ranks' batches before `index`."""
    mix = mix_of(spec)
    drawn = dict(
        zip(mix.beginnings, zip(order.rows_drawn(index), order.items, strict=True), strict=True)
    )
    found: list[dict[str, Any]] = []
    for place, source in enumerate(listed_sources(spec)):
        rows, items = drawn.get(place, (0, 1))
        name = {"name": mix.names[place]} if mix.names else {}
        passes = rows * order.row_items / max(items, 1)
        found.append({**name, "source": label_of(source.paths), "rows": rows, "passes": passes})
    return found


class Stream:
    """Until a batch is taken, the job follows the ranks that are detected. Then they are fixed.

    If the `Spec` has a transform and there is no `code` for workers, it runs in this process. The
    session then gives plain NumPy batches, and `output` converts what the transform makes of them.
    """

    def __init__(
        self,
        spec: Spec,
        dataset: Dataset,
        session: Session,
        output: NumpyOutput,
        code: tuple[Code, str] | None,
        given_ranks: tuple[int | None, int | None],
        cache: bool | str,
        lanes: int | None = None,
    ) -> None:
        self._spec, self._dataset, self._session = spec, dataset, session
        self._output = output
        self._has_transform = spec.transform is not None
        self._inline: Any = None
        self._code, self._given_ranks, self._cache = code, given_ranks, cache
        self._lanes = lanes or given_lanes(spec)
        self.has_begun = False
        # For each output of the transform, whether it is dense, and the batch that first showed it.
        self._kinds: dict[str, tuple[bool, int]] = {}
        self._signs = (ranks.signs(), self._output.narrows())
        self.process = ranks.of_process()
        self.ranks = ranks.detect(*given_ranks)
        self.job = self._start(self.ranks, self._lanes, self._signs[1])

    @property
    def lanes(self) -> int:
        """Safe to read at any time, even in a signal handler."""
        if self.has_begun or self._lanes is not None:
            return self.job.order.settings.lanes
        return self._default_lanes(ranks.detect(*self._given_ranks)[1])

    def follow_ranks(self, lanes: int | None = None) -> None:
        """Change the job if the ranks or JAX's precision have changed, or to use `lanes`."""
        signs, process = (ranks.signs(), self._output.narrows()), ranks.of_process()
        # A mesh that is made in the course of a run says nothing about the run's rows.
        is_settled = self.has_begun and process == self.process
        found = self.ranks if is_settled else ranks.detect(*self._given_ranks)
        if found != self.ranks and self.has_begun:
            raise SpecError(
                f"This process was rank {self.ranks[0]} of {self.ranks[1]} at its first batch "
                f"and is now rank {found[0]} of {found[1]}; start the process group before taking "
                "a batch, or give rank and world_size",
                code="unknown_rank",
            )
        relaned = lanes is not None and lanes != self.job.order.settings.lanes
        if found != self.ranks or signs[1] != self._signs[1] or relaned:
            self.job = self._start(found, lanes or self._lanes, signs[1])
        self._signs, self.ranks, self._lanes = signs, found, lanes or self._lanes
        self.process = process

    def find_ranks(self) -> None:
        """Follow the ranks, now that they matter."""
        self._output.start()
        if not self.has_begun:
            ranks.check_known(self._given_ranks[1])
        self.follow_ranks()

    def take(self, index: int) -> Batch:
        if self._signs != (ranks.signs(), self._output.narrows()):
            self.follow_ranks()
        if self._inline is None:
            batch = self._session.take(index)
        else:
            layout, memory = self._transform_here(index)
            batch = self._output.convert(Reader(layout)(memory))
            self._output.hand_over(batch)
        if self._has_transform:
            arrow = getattr(sys.modules.get("pyarrow"), "Array", ())
            self._check_kinds({n: not isinstance(v, arrow) for n, v in batch.items()}, index)
        self.has_begun = True
        return batch

    def element_spec(self, index: int) -> dict[str, Any]:
        self.follow_ranks()
        job = self.job
        outputs = _marked_outputs(job, index)
        if self._has_transform:
            if not job.order.steps:
                raise SpecError(
                    "There is no batch to run the transform on; check the data and filter",
                    code="no_batches",
                )
            layout = self._transform_here(index)[0] if self._inline else self._session.peek(index)
            fields = layout.fields
            self._check_kinds({field.name: bool(field.dtype) for field in fields}, index)
            rows = job.rows(index)
            outputs = [
                (f.name, f.dtype, marked(f.shape if f.role else (rows, *f.shape[1:]), f.role))
                for f in fields
                if f.dtype
            ]
        return {n: self._output.describe(n, shape, dtype_of(dtype)) for n, dtype, shape in outputs}

    def _transform_here(self, index: int) -> tuple[BatchLayout, Bytes]:
        batch, place = self._session.take(index), divmod(index, self.job.order.steps)
        result: tuple[BatchLayout, Bytes] = self._inline(batch, *place, self.job.selection(index))
        return result

    def _check_kinds(self, are_dense: dict[str, bool], index: int) -> None:
        """A list makes a dense array or an Arrow one, depending on the values in it."""
        for name, is_dense in are_dense.items():
            if name not in self._kinds and len(self._kinds) < _MOST_KINDS:
                self._kinds[name] = (is_dense, index)
            was_dense, first = self._kinds.get(name, (is_dense, index))
            if was_dense != is_dense:
                dense, arrow = (
                    "epoch {}, step {}".format(*divmod(at, self.job.order.steps))
                    for at in ((index, first) if is_dense else (first, index))
                )
                raise TransformError(
                    f"The transform's output {quoted(name)} is a dense array at {dense}, but a "
                    f"pyarrow.Array at {arrow}, as a list with a None or with rows of unequal "
                    "length becomes. Always return pyarrow.array(...) to keep it on the host, or "
                    "fill and pad it so that it is always dense."
                )

    def _default_lanes(self, world_size: int) -> int:
        sizes = [n for size in batch_sizes(self._spec).values() for n in _sizes(self._spec, size)]
        by_ranks = self._spec.shuffle is True or self._spec.lanes == "ranks"
        return math.gcd(world_size, *sizes) if by_ranks else 1

    def _start(self, found: tuple[int, int], lanes: int | None, narrows: bool) -> Job:
        spec = self._spec
        order = make_sampler(spec, self._dataset, lanes or self._default_lanes(found[1]))
        ragged = {name: each for name, each in (named_columns(spec) or {}).items() if each.ragged}
        example_rows = self._dataset.recipe.example_rows
        rows = self._output.rows(
            Split(order.sizes, *found, self._has_transform, ragged, example_rows)
        )
        is_inline = self._has_transform and self._code is None
        in_pool = narrows and not is_inline
        job = Job(spec, self._dataset, order, rows, self._code, narrows=in_pool, cache=self._cache)
        if not self._has_transform:
            outputs = _marked_outputs(job, 0)
            for name, dtype, _ in outputs:
                self._output.dtype(name, dtype_of(dtype))
            shapes = {name: shape for name, _, shape in outputs}
            self._output.check(shapes, [*job.recipe.names, *shapes])
        self._session.start(job)
        if is_inline:
            from shmloader.workers.tasks.assemble import InlineTransform

            self._inline = InlineTransform(spec.transform, spec.seed, narrows, job.recipe)
        return job


def _marked_outputs(job: Job, index: int) -> list[tuple[str, str, Any]]:
    roles = job.recipe.roles
    return [(n, dtype, marked(shape, roles.get(n, ""))) for n, dtype, shape in job.outputs(index)]
