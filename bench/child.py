"""The far end of `isolation.Child`: makes the call found in a folder and saves its value there."""

import importlib
import pickle
import sys
from pathlib import Path


def main(folder: Path) -> None:
    module, name, arguments = pickle.loads((folder / "call").read_bytes())
    value = getattr(importlib.import_module(module), name)(*arguments)
    (folder / "result").write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
