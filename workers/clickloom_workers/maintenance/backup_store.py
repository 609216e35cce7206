"""Where a backup is kept: a folder, or a prefix in an object store.

    clickloom-backup.json    the index: each file of the state, with the digest of its content
    clickloom-files/DIGEST   the contents

Replacing the index is the only commit. A content is trusted only if the index lists it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec
import pyarrow as pa
import xxhash
from pyarrow import fs

from clickloom_featurestore.storage.atomic_files import (
    STORED_NAMES,
    decode_record,
    encode_record,
    sync,
)
from clickloom_featurestore.storage.damage import DamageError
from clickloom_models.errors import ClickloomError
from clickloom_workers.reading.inputs import URL, require_escaped_secret, without_secrets

FORMAT = 1
INDEX, FILES = "clickloom-backup.json", "clickloom-files"
_DIGEST = "[0-9a-f]{32}"
_PART = r"\w[\w.-]*"  # so that no path leaves the state folder
_CHUNK_BYTES = 8 << 20
_REMEDY = "Run `clickloom backup` to that place again to mend it, or restore another backup."


class Entry(msgspec.Struct, frozen=True, array_like=True):
    path: Annotated[str, msgspec.Meta(pattern=rf"\A{_PART}(/{_PART})*\Z")]
    size: int
    modified_ns: int
    digest: Annotated[str, msgspec.Meta(pattern=rf"\A{_DIGEST}\Z")]


class Index(msgspec.Struct, frozen=True, kw_only=True, rename=STORED_NAMES):
    format: int = FORMAT
    created: datetime
    fingerprint: dict[str, Any]
    impressions: int
    last_row: tuple[int, int] | None = None  # an impression's `seq` and id: whose state this is
    files: tuple[Entry, ...]


def digest_of(source: IO[bytes], copy: IO[bytes] | None = None) -> str:
    digest = xxhash.xxh3_128()
    while chunk := source.read(_CHUNK_BYTES):
        digest.update(chunk)
        if copy is not None:
            copy.write(chunk)
    return digest.hexdigest()


class BackupStore:
    def __init__(self, place: str) -> None:
        self.name = without_secrets(place)
        self._store, root = (
            fs.FileSystem.from_uri(place)
            if URL.match(place)
            else (fs.LocalFileSystem(), str(Path(place).resolve()))
        )
        self._root = root.rstrip("/")
        self.folder = Path(root) if isinstance(self._store, fs.LocalFileSystem) else None

    def has_index(self) -> bool:
        return self._store.get_file_info(f"{self._root}/{INDEX}").is_file

    def index(self) -> Index | None:
        if not self.has_index():
            return None
        with self._store.open_input_stream(f"{self._root}/{INDEX}", None) as file:
            text = file.read()
        return decode_record(text, Index, FORMAT, f"{self.name}/{INDEX}", _REMEDY)

    def sizes(self) -> dict[str, int]:
        """Of the contents that are there, whole or not."""
        selector = fs.FileSelector(f"{self._root}/{FILES}", allow_not_found=True)
        found = self._store.get_file_info(selector)
        return {f.base_name: f.size for f in found if re.fullmatch(_DIGEST, f.base_name)}

    def put(self, path: Path, digest: str) -> None:
        with path.open("rb") as source, self._writing(f"{FILES}/{digest}") as copy:
            digest_of(source, copy)

    def get(self, digest: str, path: Path | None = None) -> bool:
        """Whether the content was there, and is what its digest says. It is copied to `path`."""
        try:
            source = self._store.open_input_stream(f"{self._root}/{FILES}/{digest}", None)
        except FileNotFoundError:
            return False
        with source, path.open("wb") if path else nullcontext() as copy:
            return digest_of(source, copy) == digest

    def damage(self, entry: Entry) -> DamageError:
        cause = f"this copy of {entry.path} is missing or changed"
        return DamageError(f"{self.name}/{FILES}/{entry.digest}", cause, _REMEDY)

    def commit(self, index: Index) -> None:
        """Make this the backup, then delete the contents that it does not need."""
        with self._writing(f"{INDEX}.draft") as file:
            file.write(encode_record(index))
        self._sync(FILES)
        self._store.move(f"{self._root}/{INDEX}.draft", f"{self._root}/{INDEX}")
        self._sync("")
        for digest in self.sizes().keys() - {entry.digest for entry in index.files}:
            self._store.delete_file(f"{self._root}/{FILES}/{digest}")

    @contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        if self.folder:
            (self.folder / FILES).mkdir(0o770, parents=True, exist_ok=True)
        with self._store.open_output_stream(f"{self._root}/{name}", None) as file:
            yield file
        self._sync(name)

    def _sync(self, name: str) -> None:
        if self.folder:
            sync(self.folder / name)


@contextmanager
def open_backup_store(place: Path | str) -> Iterator[BackupStore]:
    """A failure in the block is reported without the credentials that a URL may hold."""
    place = str(place)
    require_escaped_secret(place)
    try:
        yield BackupStore(place)
    except (OSError, pa.ArrowException) as error:
        shown = without_secrets(place)
        raise ClickloomError(
            f"{shown}: {str(error).replace(place, shown)}. "
            "Check the place, your credentials and the free space."
        ) from None
