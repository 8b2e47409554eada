"""The filter: which columns it reads, in which types, and which rows pass.

Two parts follow: the type in which a partition's text is compared, and whether a row group's
statistics rule all its rows out.
"""

import datetime
import functools
import operator
import pickle
import re
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from shmloader.errors import DataError, SpecError
from shmloader.order.indices import Integers
from shmloader.protocol.expressions import Call, Constant, Field, Term, terms_of
from shmloader.protocol.recipe import FieldPath, Recipe
from shmloader.text import printable, quoted

from .arrays import conform, decoded, from_numpy, is_blank, is_text, numbers, plain_type

_INDEX = "\0row"
FAULTS = (pa.ArrowException, TypeError, ValueError, OverflowError)
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_LOGIC = ("and_kleene", "or_kleene", "and", "or", "xor", "invert")


class Filter:
    """`schema` has the type in which each of the columns `sources` is compared."""

    def __init__(self, recipe: Recipe) -> None:
        self.schema = pa.ipc.read_schema(pa.py_buffer(recipe.filter_schema))
        self.sources = recipe.filter_sources
        self.expression = expression_of(pickle.loads(recipe.filter), self.schema)

    @functools.cached_property
    def terms(self) -> list[Term]:
        return terms_of(self.expression)

    def passing(self, columns: Mapping[FieldPath, Any], rows: int, where: str) -> Integers:
        try:
            fields = zip(self.sources, self.schema, strict=True)
            arrays = {field.name: as_compared(columns[path], field) for path, field in fields}
            return passing_rows(arrays, rows, self.expression)
        except FAULTS as error:
            raise DataError(f"The filter fails on {where}: {_brief(error)}; change it") from None


def columns_read(
    given: Any, type_of: Callable[[str], Any], texts: Mapping[str, Collection[str]]
) -> Any:
    """The schema of the columns that the filter reads. Raises `SpecError` if it is unsuited.

    `texts` holds the values of each partition. A field that is parsed from those is marked.
    """
    fields = []
    for name, operands in operands_of(given).items():
        own = kind = type_of(name)
        if name in texts and (is_text(own) or pa.types.is_integer(own)):
            kind = _partition_type(name, own, operands, texts[name], isinstance(given, tuple))
        fields.append(pa.field(name, kind, metadata=None if kind == own else {"parsed": ""}))
    schema = pa.schema(fields)
    try:
        empty = {field.name: pa.nulls(0, field.type) for field in schema}
        passing_rows(empty, 0, expression_of(given, schema))
    except FAULTS as error:
        kinds = ", ".join(f"{printable(field.name)} is {field.type}" for field in schema)
        raise SpecError(
            f"The filter {given} cannot be applied ({_brief(error)}); {kinds}, so compare with "
            "values of that type"
        ) from None
    return schema


def is_parsed(field: Any) -> bool:
    return bool(field.metadata)


def as_compared(column: Any, field: Any) -> Any:
    """A column in the type that `columns_read` gave it."""
    if is_parsed(field) and not is_blank(column):
        return parsed(decoded(column), field.type)
    return conform(column, field.type)


def operands_of(given: Any) -> dict[str, list[Any]]:
    """Each column that the filter reads, with the types of the constants it is compared with."""
    found: dict[str, list[Any]] = {}
    if isinstance(given, tuple):
        for name, _, value in (condition for conditions in given for condition in conditions):
            values = value if isinstance(value, tuple) else (value,)
            found.setdefault(name, []).extend(
                map(_type_of, {type(item): item for item in values}.values())
            )
        return found
    terms = terms_of(given)
    for term in terms:
        if isinstance(term, Field):
            found.setdefault(term.path[0], [])
    # The whole expression is used as a truth value too.
    for call in (*terms, Call("invert", [len(terms) - 1], None)):
        if not isinstance(call, Call):
            continue
        arguments, kinds = [terms[place] for place in call.arguments], []
        if call.function in COMPARISONS:
            kinds = [term.value.type for term in arguments if isinstance(term, Constant)]
        elif call.function == "is_in":
            kinds = [plain_type(call.options["value_set"].type.value_type)]
        elif call.function in _LOGIC:
            kinds = [pa.bool_()]
        for term in arguments:
            if isinstance(term, Field) and len(term.path) == 1:
                found[term.path[0]] += kinds
    return found


def expression_of(given: Any, schema: Any) -> Any:
    if not isinstance(given, tuple):
        return given

    def typed(name: str, value: Any) -> Any:
        """JSON has only text for dates, and a user may copy a number from a folder's name."""
        if isinstance(value, tuple):
            return [typed(name, item) for item in value]
        field = schema.field(name)
        if type(value) is datetime.date and is_text(field.type):
            return value.isoformat()
        if isinstance(value, str) and is_parsed(field):
            return parsed(pa.array([value]), field.type)[0].as_py()
        if isinstance(value, str) and pa.types.is_integer(field.type):
            return pa.scalar(value).cast(field.type).as_py()
        is_date = isinstance(value, str) and pa.types.is_temporal(field.type)
        return pa.scalar(value).cast(field.type) if is_date else value

    return pq.filters_to_expression(
        [[(name, op, typed(name, value)) for name, op, value in each] for each in given]
    )


def passing_rows(arrays: dict[str, Any], rows: int, expression: Any) -> Integers:
    table = pa.table({**arrays, _INDEX: from_numpy(np.arange(rows))})
    return np.sort(numbers(table.filter(expression)[_INDEX].combine_chunks()))


def _partition_type(
    name: str, own: Any, operands: list[Any], texts: Collection[str], is_tuples: bool
) -> Any:
    others = [kind for kind in operands if not is_text(kind) and not pa.types.is_null(kind)]
    # Dates in tuples can be written as text instead, which also suits a folder named "unknown".
    if is_tuples and is_text(own) and all(map(pa.types.is_date, others)) and sorts_as_dates(texts):
        return own
    try:
        return compared_type(own, others, texts)
    except FAULTS as error:
        raise SpecError(
            f"The filter compares the partition {quoted(name)} with {others[0]}, but "
            f"{_brief(error)}; compare with the values as they are written in the folders' names"
        ) from None


def _type_of(value: Any) -> Any:
    try:
        return (value if isinstance(value, pa.Scalar) else pa.scalar(value)).type
    except FAULTS:
        return pa.null()  # Applying the filter says what is wrong with it.


def _brief(error: Exception) -> str:
    return printable(str(error).partition("\n")[0])


# Partitions.
# A folder's name has no type, so `month=01` is delivered as text. To a filter that compares it with
# 2 it is a number, and likewise with dates, times and booleans.


_DATE = re.compile(r"(\d{4})-(\d\d?)(?:-(\d\d?)(?:[T _-](.+))?)?|(\d{4})(\d\d)(\d\d)(?:T(.+))?")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?(inf|infinity|nan)", re.IGNORECASE)
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}


def compared_type(own: Any, operands: Collection[Any], texts: Collection[str]) -> Any:
    """The type in which a partition of type `own` meets constants of the types `operands`.

    Raises `ValueError` if one of its `texts` is no such value.
    """
    kind = next((kind for kind in operands if _parser(kind)), None)
    if kind is None or (types.is_integer(own) and _is_number(kind)):
        return own
    if not texts:
        return kind
    if types.is_date(kind) and not all(_fits(_date, text) for text in texts):
        kind = pa.timestamp("us")
    elif types.is_integer(kind) and not all(_fits(_integer, text) for text in texts):
        kind = pa.float64()
    values = [_parsed(text, kind) for text in texts]
    if not types.is_timestamp(kind):
        return pa.array(values).type
    if any((value.tzinfo is None) != (kind.tz is None) for value in values):
        raise ValueError("a time with a zone cannot be compared with one without")
    return pa.timestamp("us", kind.tz and "UTC")


def sorts_as_dates(texts: Collection[str]) -> bool:
    """Whether every date among them is written in full, so that its text can stand for it."""
    return all(_moment(text).date().isoformat() == text for text in texts if _fits(_moment, text))


def parsed(column: Any, kind: Any) -> Any:
    """A column of partition values as `kind`, which `compared_type` chose."""
    encoded = column.dictionary_encode()
    values = [_parsed(str(text), kind) for text in encoded.dictionary.to_pylist()]
    return pa.array(values, kind).take(encoded.indices)


def _parsed(text: str, kind: Any) -> Any:
    found = _parser(kind)
    assert found is not None
    noun, parse = found
    try:
        return parse(text)
    except (ValueError, KeyError, ArithmeticError):
        raise ValueError(f"its value {quoted(text)} is no {noun}") from None


def _parser(kind: Any) -> tuple[str, Callable[[str], Any]] | None:
    parsers: list[tuple[Callable[[Any], bool], str, Callable[[str], Any]]] = [
        (types.is_boolean, "boolean", lambda text: _TRUTHS[text.lower()]),
        (types.is_integer, "number", _integer),
        (types.is_floating, "number", lambda text: float(_number(text))),
        (types.is_decimal, "number", _number),
        (types.is_date, "date", _date),
        (types.is_timestamp, "date or time", _moment),
        (types.is_time, "time of day", _time_of_day),
    ]
    return next(((noun, parse) for suits, noun, parse in parsers if suits(kind)), None)


def _is_number(kind: Any) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))


def _fits(parse: Callable[[str], Any], text: str) -> bool:
    try:
        parse(text)
    except (ValueError, ArithmeticError):
        return False
    return True


def _number(text: str) -> Decimal:
    if not _NUMBER.fullmatch(text):  # Python would take "2024_01" for a number.
        raise ValueError(text)
    return Decimal(text)


def _integer(text: str) -> int:
    _number(text)
    return int(text)


def _moment(text: str) -> datetime.datetime:
    """A month stands for its first day, and a day for its midnight."""
    if not (match := _DATE.fullmatch(text)):
        raise ValueError(text)
    year, month, day, time = match.groups()[:4] if match[1] else match.groups()[4:]
    date = datetime.date(int(year), int(month), int(day or 1))
    return datetime.datetime.combine(date, datetime.time.fromisoformat(time or "00"))


def _date(text: str) -> datetime.date:
    moment = _moment(text)
    if moment.tzinfo or moment.time() != datetime.time():
        raise ValueError(text)
    return moment.date()


def _time_of_day(text: str) -> datetime.time:
    time = datetime.time.fromisoformat(text)
    if time.tzinfo:
        raise ValueError(text)
    return time


# Statistics: whether a filter can be true, when only the range of each column is known.
# Each term is given the set of truth values that it may have, null among them. Whatever is not
# understood may have all three, so a wrong "no" is impossible.


Outcomes = set[bool | None]

_ANY: Outcomes = {True, False, None}
_KLEENE_LOGIC = ("invert", "and_kleene", "or_kleene")
_OPERATORS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_COMPARE = dict(zip(COMPARISONS, _OPERATORS, strict=True))


class Range(NamedTuple):
    """`ends` is an array of the least and the greatest value; they are null if all values are.

    Statistics leave NaN out, so floats may hold it whatever their ends are.
    """

    ends: Any
    has_nulls: bool

    @property
    def may_hold_nan(self) -> bool:
        return bool(pa.types.is_floating(self.ends.type))


def may_pass(terms: list[Term], ranges: Mapping[str, Range]) -> bool:
    """False only if no row with values in these ranges makes the expression true."""

    def known(term: Term) -> Range | None:
        return ranges.get(term.path[0]) if isinstance(term, Field) and not term.path[1:] else None

    outcomes: list[Outcomes] = []
    for term in terms:
        found = _ANY
        try:
            if isinstance(term, Call):
                arguments = [terms[place] for place in term.arguments]
                found = _logic(term.function, [outcomes[place] for place in term.arguments])
                for place, argument in enumerate(arguments):
                    if (
                        values := known(argument)
                    ) is not None and term.function not in _KLEENE_LOGIC:
                        found = _test(term, arguments, place, values)
            elif isinstance(term, Constant) and pa.types.is_boolean(term.value.type):
                found = {term.value.as_py()}
            elif (values := known(term)) is not None and pa.types.is_boolean(values.ends.type):
                found = set(values.ends.to_pylist()) | ({None} if values.has_nulls else set())
        except FAULTS:
            found = _ANY
        outcomes.append(found)
    return True in outcomes[-1]


def _logic(function: str, arguments: list[Outcomes]) -> Outcomes:
    if function not in _KLEENE_LOGIC:
        return _ANY
    if function == "invert":
        return {None if value is None else not value for value in arguments[0]}
    decisive = function == "or_kleene"
    return {
        decisive if decisive in (a, b) else None if None in (a, b) else not decisive
        for a in arguments[0]
        for b in arguments[1]
    }


def _test(call: Call, arguments: list[Term], place: int, values: Range) -> Outcomes:
    """The outcomes of a call whose argument at `place` is a column."""
    has_values = not values.ends.null_count
    if call.function in ("is_null", "is_valid"):
        nan_is_null = call.options is not None and call.options["nan_is_null"].as_py()
        nulls = {True} if values.has_nulls or (nan_is_null and values.may_hold_nan) else set()
        nulls |= {False} if has_values else set()
        return {is_null == (call.function == "is_null") for is_null in nulls}
    if call.function == "is_in":
        return _membership(values, call.options["value_set"].values)
    if call.function not in _COMPARE or not isinstance(other := arguments[1 - place], Constant):
        return _ANY
    if not has_values or not other.value.is_valid:
        return {None}
    compare = _COMPARE[call.function]
    # Arrow does the comparing, so that types are brought together as they are in the filter.
    below, equal, above = (
        test(values.ends, other.value).to_pylist() for test in (pc.less, pc.equal, pc.greater)
    )
    signs = [-1] * below[0] + [1] * above[1] + [0] * (any(equal) or (below[0] and above[1]))
    found: Outcomes = {compare(0, sign) if place else compare(sign, 0) for sign in signs}
    if values.may_hold_nan or not signs:  # With no sign, the constant is NaN.
        found.add(compare is operator.ne)
    return found | {None} if values.has_nulls else found


def _membership(values: Range, members: Any) -> Outcomes:
    """What a null gives depends on the call's options, so it may give anything not ruled out."""
    found: Outcomes = {False, None}
    if values.has_nulls and members.null_count:
        return _ANY
    if values.ends.null_count:
        return found
    low, high = values.ends
    if low == high and not values.may_hold_nan and not values.has_nulls and not members.null_count:
        return {pc.is_in(values.ends, members)[0].as_py()}
    members = members.drop_null().cast(values.ends.type)
    outside = pc.or_(pc.less(members, low), pc.greater(members, high))  # A NaN is not outside.
    return found if pc.all(outside, min_count=0).as_py() else _ANY
