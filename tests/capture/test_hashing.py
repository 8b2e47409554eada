"""A function's key is the same wherever its result must be, and differs wherever it may not be."""

import json
import os
import textwrap

import numpy as np
import pytest

from shmloader import SpecError
from shmloader.capture.hashing import stable_key
from support.processes import run_python, write_script

HELPER = """
    import functools
    SCALE = 2
    UNUSED = 0
    @functools.singledispatch
    def scaled(x): return x * SCALE
    @scaled.register
    def _(x: str): return "text"
"""
SCRIPT = """
    import abc, collections, dataclasses, enum, functools, json, logging, os, re, threading
    import numpy as np, pyarrow as pa
    import helper
    from shmloader.capture.hashing import stable_key

    class Mode(enum.Enum):
        FAST = 11
        SLOW = 12

    class Base(abc.ABC):
        limit = 13
        @property
        def bound(self): return self.limit + 14
        @functools.cached_property
        def later(self): return 15

    @dataclasses.dataclass
    class Step(Base):
        modes: set[Mode] = dataclasses.field(default_factory=set)
        size: int | None = None
        def __call__(self, table): return self.bound, self.later, self.modes
        def method(self, table): return self.size

    Pair = collections.namedtuple("Pair", "left right")
    WORDS = {"ant", "bee", "cat", "dog", ("elk", 16)}
    LOCK, LOG, PATTERN = threading.Lock(), logging.getLogger(__name__), re.compile("a+")
    WEIGHTS, TABLE = np.arange(17.0)[::2], pa.table({"x": [[18], None]})

    @functools.cache
    def even(n): return n == 0 or odd(n - 1)
    def odd(n): return n != 19 and even(n - 1)
    def make(amount): return lambda table: table + amount
    def defaults(table, first=20, *, second=21): return first
    def late(table):
        from lazy import AMOUNT
        return AMOUNT
    helper.SCALE = 22

    functions = {
        "constants": lambda t: [x in {"p", "q", "r", "s"} for x in t],
        "globals": lambda t: (WORDS, LOCK, LOG, PATTERN.sub, Pair(1, 23)),
        "arrays": lambda t: (np.dot(WEIGHTS, t), TABLE, np.float32(1)),
        "recursive": lambda t: even(t),
        "closure": make(24),
        "defaults": defaults,
        "partial": functools.partial(make, amount=25),
        "object": Step({Mode.FAST, Mode.SLOW}),
        "method": Step(size=26).method,
        "module": lambda t: helper.scaled(t),
        "late": late,
        "environment": lambda t: os.environ["LOWERCASE"],
    }
    print(json.dumps({name: stable_key(f) for name, f in functions.items()}))
"""


def keys_of(folder, script=SCRIPT, helper=HELPER, lazy="AMOUNT = 1", **environment):
    folder.mkdir()
    for name, text in (("script.py", script), ("helper.py", helper), ("lazy.py", lazy)):
        write_script(folder, text, name)
    environment = {**os.environ, "PYTHONHASHSEED": "1", **environment}
    return json.loads(run_python("script.py", cwd=folder, env=environment).stdout)


def test_keys_are_equal_in_another_folder_and_process_after_unrelated_edits(tmp_path):
    keys = keys_of(tmp_path / "first")
    edited = "\n\nOTHER = 5\ndef other(): pass\n" + textwrap.dedent(SCRIPT)
    helper = HELPER.replace("UNUSED = 0", "UNUSED = 1")
    assert keys_of(tmp_path / "second", edited, helper, PYTHONHASHSEED="2") == keys
    assert len(set(keys.values())) == len(keys)


def test_keys_follow_other_modules_and_the_environment(tmp_path):
    keys = keys_of(tmp_path / "first")
    helper = HELPER.replace('"text"', '"other"')
    other = keys_of(tmp_path / "second", helper=helper, lazy="AMOUNT = 2", LOWERCASE="1")
    assert {name for name in keys if keys[name] != other[name]} == {"module", "late", "environment"}


@pytest.mark.parametrize(
    ("old", "changed"),
    [
        *((number, {"object"}) for number in ("11", "13", "14", "15")),
        *((text, {"globals"}) for text in ("16", "23", "bee", "a+")),
        *((number, {"arrays"}) for number in ("17", "18")),
        *((number, {"defaults"}) for number in ("20", "21")),
        *[("19", {"recursive"}), ("22", {"module"}), ("24", {"closure"})],
        *[("25", {"partial"}), ("26", {"method"})],
    ],
)
def test_a_changed_value_changes_the_keys_of_just_those_that_reach_it(
    old, changed, tmp_path, monkeypatch, capsys
):
    write_script(tmp_path, HELPER, "helper.py")
    write_script(tmp_path, "AMOUNT = 1", "lazy.py")
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for text in (SCRIPT, SCRIPT.replace(old, old + "0")):
        exec(textwrap.dedent(text), {"__name__": "__main__"})
        found.append(json.loads(capsys.readouterr().out))
    assert {name for name in found[0] if found[0][name] != found[1][name]} == changed


def test_values_that_compare_equal_but_act_differently_have_other_keys():
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, 0.0, -0.0, {1: 2, 3: 4}, {3: 4, 1: 2}]
    values += [np.zeros(4, "i4"), np.zeros(4, "f4"), np.zeros((2, 2), "f4"), np.add, np.subtract]
    values += [np.ma.array([1], mask=[hidden]) for hidden in (False, True)]
    values += [",".join, ";".join, np.vectorize(lambda x: 1), np.vectorize(lambda x: 2)]
    assert len({stable_key(lambda table, value=value: value) for value in values}) == len(values)


def test_an_installed_library_counts_by_its_version(tmp_path):
    keys = []
    for number, version in enumerate(("1.0", "1.0", "1.1")):
        site = tmp_path / str(number) / "site-packages"
        (site / "words.dist-info").mkdir(parents=True)
        (site / "words.dist-info" / "METADATA").write_text(f"Name: words\nVersion: {version}\n")
        (site / "words.py").write_text("def split(text): return text.split()")
        script = "from shmloader.capture.hashing import *; import words\n"
        script += "print(stable_key(lambda table: words.split(table)))"
        keys.append(run_python("-c", script, env={**os.environ, "PYTHONPATH": str(site)}).stdout)
    assert keys[0] == keys[1] != keys[2]


TOKENIZER = """
    import sys, tokenizers
    from shmloader.capture.hashing import stable_key

    tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1])
    compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    def tokenise(texts): return compiled.encode_batch(texts), tokenizer
    print(stable_key(tokenise))
    tokenise(["the sat"])
    print(stable_key(tokenise))
"""


def test_a_tokenizer_has_one_key_in_every_process_even_after_use(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    write_script(tmp_path, TOKENIZER)
    keys = []
    for text in ("the cat sat on the mat", "the dog sat on the log"):
        letters = {letter: number for number, letter in enumerate(dict.fromkeys(text))}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab=letters, merges=[]))
        if hasattr(tokenizers, "trainers"):  # Release 1.0 has none.
            trainer = tokenizers.trainers.BpeTrainer(show_progress=False)
            tokenizer.train_from_iterator([text], trainer)
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        runs = (run_python("script.py", "tokenizer.json", cwd=tmp_path) for _ in range(2))
        keys.append({key for run in runs for key in run.stdout.split()})
    assert [len(found) for found in keys] == [1, 1]
    assert keys[0] != keys[1]


@pytest.mark.parametrize("value", [(n for n in ()), np.frompyfunc(lambda x: x, 1, 1)])
def test_a_value_that_cannot_be_keyed_is_named_with_the_remedy(value):
    settings = {"source": value}
    with pytest.raises(SpecError, match=r"settings > source .*Prepare\(\.\.\., key="):
        stable_key(lambda table: settings)
