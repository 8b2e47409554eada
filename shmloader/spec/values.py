"""What the parts of a `Spec` share: their `repr`, lists of names, filters and users' functions."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from typing import Any, TypeAlias

from shmloader import checks
from shmloader.errors import SpecError
from shmloader.text import redact

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Sequence[Path]

_OPERATORS = ("=", "==", "!=", "<", "<=", ">", ">=", "in", "not in")


class Value:
    def _keep(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        parts: list[str] = []
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.default is MISSING:
                parts.append(f"{field.name}={value!r}" if parts else repr(value))
            elif type(value) is not type(field.default) or value != field.default:
                parts.append(f"{field.name}={value!r}")
        return redact(f"{type(self).__name__}({', '.join(parts)})")


def is_list(value: Any) -> bool:
    # A set has no order that two processes would agree on.
    unordered = (str, bytes, Mapping, set, frozenset)
    return isinstance(value, Iterable) and not isinstance(value, unordered)


def column_names(what: str, value: Any) -> tuple[str, ...]:
    if not is_list(value) or not (names := tuple(value)):
        raise SpecError(f"{what} must be a name or a list of at least one name, not {value!r}")
    return tuple(checks.column_name(f"Each entry of {what}", name) for name in names)


def checked_filter(value: Any) -> Any:
    """An Expression as it is; tuples as alternatives, each of conditions that must all hold."""
    compute = sys.modules.get("pyarrow._compute")
    if value is None or (compute is not None and isinstance(value, compute.Expression)):
        return value

    def is_condition(item: Any) -> bool:
        return isinstance(item, list | tuple) and len(item) > 0 and isinstance(item[0], str)

    def condition(item: Any) -> tuple[str, str, Any]:
        if not is_condition(item) or len(item) != 3 or item[1] not in _OPERATORS:
            raise SpecError(
                f"Each condition of filter is (column, operator, value), with an operator among "
                f"{', '.join(_OPERATORS)}; {item!r} is not"
            )
        name, operator, operand = item
        if operator.endswith("in"):
            if not is_list(operand) and not isinstance(operand, set | frozenset):
                raise SpecError(f"The filter {item!r} needs a list of values after {operator!r}")
            # A set is put in order, so that equal filters in two processes share their blocks.
            operand = tuple(operand if is_list(operand) else sorted(operand, key=repr))
        return name, operator, operand

    if is_condition(value):
        value = [value]
    if isinstance(value, list | tuple) and value:
        alternatives = [value] if is_condition(value[0]) else value
        if all(isinstance(a, list | tuple) and a for a in alternatives):
            return tuple(tuple(map(condition, conditions)) for conditions in alternatives)
    raise SpecError(
        f'filter must be a pyarrow.compute.Expression or a list such as [("day", ">", 3)], '
        f"not {value!r}; to keep every row, give None"
    )


def import_function(role: str, name: str, folder: str | None = None) -> Callable[..., Any]:
    """The function that "module:function" names, from the import path or else from `folder`."""
    module, _, attribute = name.strip().partition(":")
    if not module or not attribute:
        raise SpecError(f'{role} must be a function or "module:function", not {name!r}')
    try:
        if folder and folder not in sys.path and not importlib.util.find_spec(module.split(".")[0]):
            sys.path.append(folder)
        found: Any = functools.reduce(
            getattr, attribute.split("."), importlib.import_module(module)
        )
    except Exception as error:
        raise SpecError(
            f"{role} {name!r} cannot be imported ({type(error).__name__}: {error}); "
            "check its name, and put its module on the import path or beside the spec file"
        ) from error
    if not callable(found):
        raise SpecError(f"{role} {name!r} is {found!r}; name a function")
    return found  # type: ignore[no-any-return]


@dataclass(frozen=True, repr=False)
class Prepare(Value):
    """A function that turns the files' rows into the rows to load, such as text into tokens.

    Afterwards `"_file"` still names the original file, and `"_row"` counts the rows that were made
    from it, within the part if the `Spec` is split. To keep the source's numbers, name `"_row"` in
    `columns` and return it.

    Random generators are seeded by the range of rows alone. For several versions of the rows, pass
    a number `n`, and draw from `np.random.default_rng([n, np.random.randint(2**32)])`.

    Args:
        f: Gets a range of consecutive rows of one file, of up to about 32 MiB, as a
            `pyarrow.Table`. Returns a table or a dict of columns, with any number of rows. One call
            must end within the client's `timeout`. Or `"module:function"`.
        columns: The columns that `f` gets, which may include partitions, `"_file"` and `"_row"`.
            Default: all of the file's, and its partitions.
        key: Names the result, for any process to reuse. Change it whenever the result would change.
            Default: a hash of the code, and of the values, files and environment variables that it
            reads.
    """

    f: Callable[[Any], Any] | str
    _: KW_ONLY
    columns: Sequence[str] | None = None
    key: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.f, str):
            self._keep("f", import_function("prepare", self.f))
        if not callable(self.f):
            raise SpecError(f"prepare must be a function of a table, not {self.f!r}")
        if self.columns is not None:
            given = [self.columns] if isinstance(self.columns, str) else self.columns
            self._keep("columns", tuple(dict.fromkeys(column_names("Prepare's columns", given))))
        if self.key is not None and (not isinstance(self.key, str) or not self.key):
            raise SpecError(f'Prepare\'s key must be text, such as "gpt2", not {self.key!r}')


def checked_prepare(value: Any) -> Prepare | None:
    return value if value is None or isinstance(value, Prepare) else Prepare(value)
