"""Where the next batch comes from, and every way in which that can change.

Programs often take one batch after loading a state, to build a model by. So a pass that is asked
for a single batch from a loaded position counts as a peek, and the next pass starts there again.
"""

import enum
import weakref

from shmloader.errors import StateError


class Since(enum.Enum):
    """The last event. Taking a batch gives BATCH, or RESET at the end of an epoch."""

    RESET = enum.auto()
    BATCH = enum.auto()
    LOAD = enum.auto()
    #: A load, then a reset to the epoch that the loaded position had just finished.
    LOAD_FINISHED = enum.auto()
    #: A load of a state whose epochs had another length, so that its numbers no longer apply.
    LOAD_RECOUNTED = enum.auto()


class Position:
    """`index` counts batches from the start of epoch 0. `passes` changes when a pass ends."""

    def __init__(self, steps: int, *, endless: bool) -> None:
        self.index = 0
        self.since = Since.RESET
        self.passes = 0
        self.steps = max(steps, 1)
        self._is_empty = steps == 0
        self.is_endless = endless
        # The loaded index and its `since`, kept until a pass from that index has ended.
        self._loaded: tuple[int, Since] | None = None
        # The first pass from the loaded index, until it is asked for a second batch.
        self._peeking_iterator: weakref.ref[object] | None = None
        self._has_peeked = False

    @property
    def epoch(self) -> int:
        return self._shown_index // self.steps

    @property
    def step(self) -> int:
        return self._shown_index % self.steps

    @property
    def is_after_peek(self) -> bool:
        """Whether one batch has been taken since a load, and no other has been asked for."""
        if self._loaded is None or self._peeking_iterator is None:
            return False
        return self.index == self._loaded[0] + 1

    @property
    def is_loaded(self) -> bool:
        """Whether no batch has been taken since a state was loaded."""
        return self.since in (Since.LOAD, Since.LOAD_FINISHED, Since.LOAD_RECOUNTED)

    def reset(self, epoch: int | None = None, step: int | None = None) -> None:
        if step is not None:
            index = (self.epoch if epoch is None else epoch) * self.steps + step
            self._loaded = None
            self._move(index, Since.RESET)
        elif epoch is None:
            self._continue(ends_epoch=not self.is_endless)
        else:
            self._go_to(epoch)

    def load(self, index: int, *, is_recounted: bool) -> None:
        self._move(index, Since.LOAD_RECOUNTED if is_recounted else Since.LOAD)
        self._loaded, self._peeking_iterator, self._has_peeked = (index, self.since), None, False

    def return_to(self, earlier: "Position") -> None:
        """Restore an earlier copy of this position, and end the running pass."""
        vars(self).update(vars(earlier), passes=self.passes + 1)

    def undo_peek(self) -> None:
        if self._loaded is not None and self.is_after_peek:
            self._move(*self._loaded)

    def begin_epoch_pass(self, iterator: object) -> int:
        """Start a pass over the rest of the epoch. Returns the index at which it ends."""
        self.reset()
        if self.since is Since.LOAD_FINISHED:
            self.since = Since.LOAD
            return self.index
        self._peeking_iterator = weakref.ref(iterator) if self.is_loaded else None
        return self.index if self._is_empty else (self.epoch + 1) * self.steps

    def begin_endless_pass(self, iterator: object) -> None:
        self._continue(ends_epoch=False)
        self._peeking_iterator = weakref.ref(iterator) if self.is_loaded else None

    def continue_pass(self) -> None:
        """The running pass is asked for another batch, so it is no peek."""
        self._peeking_iterator = None

    def advance(self) -> None:
        self.index += 1
        self.since = Since.BATCH if self.index % self.steps else Since.RESET

    @property
    def _shown_index(self) -> int:
        """A peek at an epoch's last batch must not start a loop over epochs at the next one."""
        is_dropped = self._peeking_iterator is not None and self._peeking_iterator() is None
        if is_dropped and self.is_after_peek and self.index % self.steps == 0:
            return self.index - 1
        return self.index

    def _continue(self, *, ends_epoch: bool) -> None:
        moves_on = ends_epoch and self.since is Since.BATCH
        # Only once, or a program that makes an iterator for each step would never advance.
        if self.is_after_peek and not self._has_peeked:
            self._has_peeked = True
            self.undo_peek()
        elif self.is_after_peek and moves_on:
            raise StateError(
                "Two passes have each taken one batch from the loaded position, and another would "
                f"leave out the rest of epoch {self.epoch}; call reset({self.epoch}) to start at "
                f"the loaded position, or reset({self.epoch + 1}) to go on",
                code="position_lost",
            )
        elif self.is_loaded:
            self._move(self.index, self.since)
        else:
            self._loaded = None
            self._move((self.epoch + 1) * self.steps if moves_on else self.index, Since.RESET)

    def _go_to(self, epoch: int) -> None:
        if self._loaded is not None and epoch <= self._loaded[0] // self.steps:
            self.undo_peek()
            loaded_epoch, loaded_step = divmod(self._loaded[0], self.steps)
            if loaded_step and not self.is_loaded and epoch == loaded_epoch == self.epoch:
                raise StateError(
                    f"reset({epoch}) would repeat the {loaded_step} batches before the loaded "
                    "position, since several batches have been taken from there; load the state "
                    f"again, or start the epoch over with reset({epoch}, 0)",
                    code="position_lost",
                )
        if self.since is Since.LOAD_RECOUNTED:
            if epoch != self.epoch:
                raise StateError(
                    f"reset({epoch}) would throw away the loaded position. The state was saved "
                    f"with another steps_per_epoch, and is now at epoch {self.epoch}, step "
                    f"{self.step}; start the loop at client.epoch, or move with reset({epoch}, 0)",
                    code="position_lost",
                )
            self._move(self.index, self.since)
        elif not self.is_loaded or epoch > self.epoch:
            self._loaded = None
            self._move(epoch * self.steps, Since.RESET)
        elif epoch == self.epoch:
            self._move(self.index, Since.LOAD)
        elif self.index == (epoch + 1) * self.steps:
            self._move(self.index, Since.LOAD_FINISHED)
        else:
            raise StateError(
                f"reset({epoch}) would throw away the loaded position, epoch {self.epoch}, step "
                f"{self.step}; start the loop at client.epoch, or go back with reset({epoch}, 0)",
                code="position_lost",
            )

    def _move(self, index: int, since: Since) -> None:
        self.index, self.since = index, since
        self.passes += 1
