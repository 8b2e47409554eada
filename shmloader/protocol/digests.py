"""Short hashes: of large values, and of this copy of shmloader's source.

The second lets processes of different releases refuse each other. Messages are positional, and what
a worker makes of a recipe lies in all of its code, so it covers the whole source, and nobody has to
remember to raise it. It is in no key of the store.
"""

import hashlib
import importlib.util
import os
from collections.abc import Iterable


def short_digest(parts: Iterable[bytes]) -> str:
    hasher = hashlib.blake2b(digest_size=12)
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.hexdigest()


def _source_digest() -> bytes:
    files: dict[str, str] = {}
    # An installed `workers` lies inside the package, and an editable one beside it.
    for package in ("shmloader", "shmloader.workers"):
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        # Every process does this as it starts, and `pathlib` would take three times as long.
        top = os.path.dirname(spec.origin)
        for folder, below, names in os.walk(top):
            below[:] = [name for name in below if name != "__pycache__"]
            prefix = package + folder[len(top) :].replace(os.sep, ".")
            files |= {f"{prefix}.{n}": f"{folder}/{n}" for n in names if n.endswith(".py")}
    hasher = hashlib.sha256()
    for name, path in sorted(files.items()):
        with open(path, "rb", buffering=0) as file:
            hasher.update(name.encode() + b"\0" + file.read())
    return hasher.digest()


_DIGEST = _source_digest()

#: Compared in the greeting.
RELEASE = _DIGEST[:8].hex()
#: Compared in every frame, before it is decoded. The first release wrote 1.
PROTOCOL = 2 + int.from_bytes(_DIGEST[8:12], "little") % 65_000
MISMATCH = (
    "run the daemon and the trainer from the same version of shmloader, "
    "and restart both after an upgrade"
)
