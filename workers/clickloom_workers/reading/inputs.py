"""From what the user typed to files: paths, folders, globs, URLs and standard input."""

import glob
import io
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import unquote, urlsplit

import pyarrow as pa

from clickloom_models.errors import ClickloomError

URL = re.compile(r"[a-z][a-z0-9+]*://")
# A password with a mark that ends a host's name. Outside S3, digits there are a port.
_UNESCAPED_SECRET = re.compile(r"(?:s3://[^/?@]*:|[^/]*//[^/?@]*:(?!\d+/))[^@]*[][/?#*][^@]*@")
# What a table keeps beside its data files, some of which hold deleted rows.
_TABLE_MARKS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


@dataclass(frozen=True, slots=True)
class Input:
    name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    is_local_file: bool = False  # or in memory: it can seek, so it need not be copied first


def find_inputs(paths: Sequence[Path | str | Input]) -> list[Input]:
    inputs = []
    for given in paths:
        if isinstance(given, Input):
            found = [given]
        elif (path := str(given)) == "-":
            found = [Input("standard input", lambda: nullcontext(sys.stdin.buffer))]
        else:
            found = _in_store(path) if URL.match(path) else _on_disk(path)
        if not found:
            raise ClickloomError(
                f"{without_secrets(path)}: no such file, or no file in it. Check the path."
            )
        inputs += found
    return inputs


def partition_of(name: str) -> dict[str, str | None]:
    """The columns in a file's folder names, as Hive writes them: `device=mobile/`."""
    pairs = re.findall(r"(?:^|(?<=/))([^/=]+)=([^/]*)/", name)
    return {k: None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}


def _table_error(folder: object, mark: str) -> ClickloomError:
    kind = _TABLE_MARKS[mark]
    return ClickloomError(
        f"{_printable(str(folder))} has {mark}, so it is a {kind} table, whose files may hold "
        f"deleted rows. Read it with {kind}'s library, and ingest that frame or a Parquet export."
    )


def _is_data(relative: PurePosixPath | Path) -> bool:
    """Exports leave markers such as _SUCCESS and .crc files beside their data."""
    return relative.suffix != ".md" and not any(part[0] in "._" for part in relative.parts)


def _on_disk(pattern: str) -> list[Input]:
    typed = Path(pattern)
    matches = [pattern] if typed.exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    files: list[Path] = []
    for path in sorted(map(Path, matches)):
        if path.is_dir():
            inside = (file for file in path.rglob("*") if _is_data(file.relative_to(path)))
            files += sorted(filter(Path.is_file, inside))
        else:
            files.append(path)
    for folder in {folder for file in files for folder in file.absolute().parents}:
        for mark in _TABLE_MARKS:
            if any(folder.glob(mark)):
                raise _table_error(folder, mark)
    return [
        Input(_printable(str(file)), partial(io.FileIO, file), file.is_file())
        for file in dict.fromkeys(files)
    ]


def _in_store(url: str) -> list[Input]:
    from pyarrow import fs

    require_escaped_secret(url)
    address, mark, options = url.partition("?")
    pattern = re.search(r"/([^/]*\*.*)", address)
    base = address[: pattern.start()] if pattern else address.rstrip("/")
    shown = without_secrets(base)
    try:
        store, root = fs.FileSystem.from_uri(base + mark + options)
        kind = store.get_file_info(root).type
        if kind != fs.FileType.Directory:
            found = kind == fs.FileType.File and not pattern
            return [Input(shown, partial(store.open_input_stream, root, None))] if found else []
        listing = store.get_file_info(fs.FileSelector(root, recursive=True))
    except (OSError, pa.ArrowException) as error:
        reason = str(error).replace(base + mark + options, shown)
        raise ClickloomError(f"{shown}: {reason}. Check the URL and your credentials.") from None
    names = sorted(PurePosixPath(file.path).relative_to(root) for file in listing if file.is_file)
    for mark in _TABLE_MARKS:
        if any(name.match(mark) or mark in name.parts for name in names):
            raise _table_error(shown, mark)
    return [
        Input(
            _printable(f"{shown}/{name}"), partial(store.open_input_stream, f"{root}/{name}", None)
        )
        for name in names
        if _is_data(name) and (not pattern or _matches(name, pattern[1]))
    ]


def _matches(name: PurePosixPath, pattern: str) -> bool:
    """As on disk: `*` stays within a folder, `**` does not, and a folder brings what it holds."""
    if "**" in pattern:
        return fnmatchcase(str(name), pattern.replace("**/", "*"))
    parts = PurePosixPath(pattern).parts
    return len(parts) <= len(name.parts) and all(map(fnmatchcase, name.parts, parts, strict=False))


def require_escaped_secret(path: str) -> None:
    """Else a part of it is taken for the host and the rest for the path, and both are shown."""
    if URL.match(path) and _UNESCAPED_SECRET.match(path):
        raise ClickloomError(
            f"The secret in the {path.partition(':')[0]}:// URL holds one of / ? # * [ ]. "
            "Percent-encode it (%2F for /), or give the credentials in the environment."
        )


def without_secrets(path: str) -> str:
    if not URL.match(path):
        return _printable(path)
    parts = urlsplit(path)
    return _printable(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")


def _printable(name: str) -> str:
    return name if name.isprintable() else name.encode("unicode_escape").decode()
