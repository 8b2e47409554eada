"""Of an object of settings, a key covers the fields that are read, and all if that is in doubt."""

import argparse
import collections
import dataclasses
import textwrap
import types

import pytest

from shmloader.capture.hashing import stable_key

HELPERS = """
    import dataclasses, functools, json

    def helper(table, options, *, more=None): return options.column
    def by_name(table, *, options): return helper(table, options)
    def leaky(table, options): return str(options)
    def packed(*arguments): return arguments
    def recursive(n, options): return recursive(n - 1, options) if n else options.column
    def closure(options): return lambda table: [options.column for _ in table]

    class Step:
        def __init__(self, options): self.options = options
        @property
        def column(self): return self.options.column
        def __call__(self, table): return self.inner(table)
        def inner(self, table): return table[self.column]
        def aliased(self, table):
            options = self.options
            return options.column
        def everything(self, table): return vars(self)
        def returned(self): return self.options
        def indirect(self, table): return self.returned().column
"""


def key(function, args):
    namespace = {"__name__": "__main__", "args": args}
    exec(textwrap.dedent(HELPERS), namespace)
    return stable_key(eval(function, namespace))


def counted(function, make=argparse.Namespace):
    """The fields that change the key."""
    fields = {"column": "text", "lr": 0.1}
    before = key(function, make(**fields))
    assert key(function, make(**fields)) == before
    return {name for name in fields if key(function, make(**{**fields, name: 7})) != before}


@pytest.mark.parametrize(
    "function",
    [
        "lambda t: t[args.column]",
        "lambda t: [x[args.column.lower()] for x in t]",
        "lambda t: getattr(args, 'column', None)",
        "lambda t: (args.column, hasattr(args, 'absent'))",
        "lambda t, options=args: options.column",
        "lambda t: helper(t, args)",
        "lambda t: len(helper(len(t), args, more=len(t)))",
        "lambda t: [by_name(x, options=args) for x in t]",
        "lambda t: recursive(3, args)",
        "closure(args)",
        "functools.partial(helper, options=args)",
        "Step(args)",
        "Step(args).aliased",
    ],
)
def test_a_field_that_is_not_read_does_not_count(function):
    assert counted(function) == {"column"}


@pytest.mark.parametrize(
    "function",
    [
        "lambda t: (args.column, args.lr)",
        "lambda t: vars(args)",
        "lambda t: args.__dict__",
        "lambda t: f'{args}'",
        "lambda t: getattr(args, t)",
        "lambda t: getattr(args, 'column' if t else 'lr')",
        "lambda t: getattr(args, 'column'[:0] + 'lr' * len(t)) + args.column",
        "lambda t: getattr(t, 'column', args)",
        "lambda t: str(args if t else t)",
        "lambda t: (leaky if t else helper)(t, args) + len(t) * len(t) + len(t)",
        "lambda t: (t or helper)(t, args)",
        "lambda t: helper(t, [args])",
        "lambda t: helper(t, args or t)",
        "lambda t: helper(t, t.wrap(args))",
        "lambda t: helper(*t, args)",
        "lambda t: helper(t, args) + leaky(t, args)",
        "lambda t: leaky(t, options=args)",
        "lambda t: packed(t, args)",
        "lambda t: t.helper(t, args)",
        "lambda t, helper=None: helper(t, args)",
        "lambda t, options=args: locals()",
        "functools.partial(leaky, options=args)",
        "functools.partial(json.dumps, args)",
        "Step(args).everything",
        "Step(args).indirect",
    ],
)
def test_all_fields_count_where_the_object_is_used_whole(function):
    assert counted(function) == {"column", "lr"}


@dataclasses.dataclass(slots=True)
class Slotted:
    column: str
    lr: float


@pytest.mark.parametrize(
    ("function", "make"),
    [
        ("args.column", types.SimpleNamespace),
        ("args.column", Slotted),
        ("args.column", collections.namedtuple("Options", "column lr")),
        ("args.column", lambda **fields: type("Options", (), fields)),
        ("args.column", type("Options", (dict,), {"__getattr__": dict.__getitem__})),
        ("args['column']", dict),
        ("args.get('column', 3), args.get('absent')", dict),
        ("args.data['column']", lambda **fields: argparse.Namespace(data=fields, **fields)),
    ],
)
def test_settings_may_be_held_in_any_common_way(function, make):
    assert counted(f"lambda t: ({function})", make) == {"column"}


def test_a_lookup_that_the_user_has_written_may_read_any_field():
    class Computed(argparse.Namespace):
        def __getattr__(self, name):
            if name != "label":
                raise AttributeError(name)
            return f"{self.column} {self.lr}"

    assert counted("lambda t: args.label", Computed) == {"column", "lr"}
    assert counted("lambda t: args.get(t)", dict) == {"column", "lr"}
    assert counted("lambda t: args.get('column' + t)", dict) == {"column", "lr"}
