"""The on-disk compilation cache: one container for each key. No failure here reaches a caller.

Entries appear by renaming and are never written again, so processes need no locks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash

from anyshape.errors import Error, ModelError
from anyshape.storage.container import UNFINISHED_SUFFIX, Container, Writer, writing
from anyshape.storage.fingerprint import fingerprint, is_compiler_intact

_DEFAULT_MEGABYTES = 1024
_MOST_ENTRIES = 4096  # listing them must stay cheap
# The folder may hold other things, which are never removed.
_OWN_FILE = re.compile(rf"[0-9a-f]{{32}}\.code(\.\w+{re.escape(UNFINISHED_SUFFIX)})?")


def size_limit() -> int:
    """Returns the cache's size limit in bytes. At 0 there is no cache."""
    text = os.environ.get("ANYSHAPE_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    try:
        return max(int(float(text) * 2**20), 0)
    except (ValueError, OverflowError):
        raise Error(f"ANYSHAPE_CACHE_MB must be a number of megabytes, not {text!r}") from None


def _usual_folder() -> str:
    try:
        from platformdirs import user_cache_dir
    except ImportError:  # as when run from a checkout, in an environment made for other work
        return "~/.cache/anyshape"
    return user_cache_dir("anyshape", appauthor=False)


def _path(key: str) -> Path:
    folder = os.environ.get("ANYSHAPE_CACHE_DIR") or _usual_folder()
    name = xxhash.xxh3_128_hexdigest(f"{fingerprint()} {key}".encode(errors="surrogatepass"))
    return Path(os.path.expanduser(folder), f"{name}.code")


def fetch(key: str) -> Container | None:
    if not size_limit():
        return None
    path = _path(key)
    try:
        entry = Container(path)
    except (OSError, ModelError):
        return None
    # An entry is code that we would run, so another user's does not count.
    if entry.manifest.get("name") != path.name or not entry.is_trusted:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used entries are evicted first
    return entry


def store(entries: Mapping[str, Callable[[Writer], None]]) -> None:
    """Each key comes with the function that writes its entry."""
    if not entries or not (limit := size_limit()) or not is_compiler_intact():
        return
    for key, fill in entries.items():
        path = _path(key)
        with contextlib.suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with writing(path, durable=False) as writer:
                writer.manifest["name"] = path.name
                fill(writer)
            if path.stat().st_size > limit:
                path.unlink()
    with contextlib.suppress(OSError):
        _trim(path.parent, limit)


def fetch_bytes(key: str) -> bytes | None:
    entry = fetch(key)
    return bytes(entry.blob(entry.manifest["bytes"])) if entry else None


def store_bytes(entries: Mapping[str, bytes]) -> None:
    def fill(data: bytes, writer: Writer) -> None:
        writer.manifest["bytes"] = writer.add(data)

    store({key: functools.partial(fill, data) for key, data in entries.items()})


def _trim(folder: Path, limit: int) -> None:
    entries = []
    with os.scandir(folder) as listing:
        for item in listing:
            if _OWN_FILE.fullmatch(item.name):
                with contextlib.suppress(OSError):  # another process may be trimming too
                    status = item.stat()
                    entries.append((status.st_mtime_ns, status.st_size, item.path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > limit or count > _MOST_ENTRIES:
            with contextlib.suppress(OSError):
                os.unlink(path)
