"""How names, paths and sizes are written in messages."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence

# Before the "@" of an Azure URL stands its container, which is no secret unless a key follows.
_USER_INFO = re.compile(r"(?<=://)(?:(?<!abfs://)(?<!abfss://)|(?=[^/@\s]*:))[^/?\s]+@")
_QUERY = re.compile(r"(\bhttps?://[^\s?'\"]+)\?(?:[^\s'\"]|'(?=[\w%&=]))*")


def is_url(path: str) -> bool:
    return "://" in path and re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", path) is not None


def is_remote(path: str) -> bool:
    return is_url(path) and not path.lower().startswith("file:")


def redact(text: str) -> str:
    """Drop the passwords and signed queries of any URL in `text`."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text)) if "://" in text else text


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shown(path: str) -> str:
    """A path or URL as it may appear in a message, a log or a status."""
    return printable(redact(path))


def quoted(name: str) -> str:
    return f'"{printable(name)}"'


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: its closest match, or what there is."""
    names = list(known)
    by_case = {other.lower(): other for other in names}
    if close := difflib.get_close_matches(name.lower(), by_case, n=1):
        return f"did you mean {quoted(by_case[close[0]])}?"
    return f"choose from {first_few(names, 20, quoted)}"


def first_few(items: Sequence[str], most: int, show: Callable[[str], str] = str) -> str:
    """Up to `most` items with commas between them, and a count of the rest."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(show, items[:most])) + more


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
