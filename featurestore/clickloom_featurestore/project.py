"""A project folder: its settings, and where each part of its state lies."""

import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from clickloom_featurestore.log.manifest import Manifest, read_manifest
from clickloom_featurestore.settings.loading import load_settings
from clickloom_featurestore.settings.settings import Settings, differing
from clickloom_featurestore.storage.damage import REBUILD, DamageError
from clickloom_featurestore.storage.locks import is_shared, shared, try_exclusive
from clickloom_featurestore.storage.swap import finish_swap
from clickloom_models.errors import ClickloomError


@dataclass(frozen=True)
class Project:
    folder: Path
    settings: Settings

    @classmethod
    def open(cls, folder: Path | str = ".") -> Self:
        folder = Path(folder).resolve()
        return cls(folder, load_settings(folder))

    @property
    def state(self) -> Path:
        return self.folder / "state"

    @property
    def log(self) -> Path:
        return self.state / "log"

    @property
    def counters(self) -> Path:
        return self.state / "counters"

    @property
    def join_state(self) -> Path:
        return self.state / "ledger"

    @property
    def catalogue(self) -> Path:
        return self.state / "catalogue"

    @property
    def matrix(self) -> Path:
        return self.state / "matrix"

    @property
    def models(self) -> Path:
        return self.state / "models"

    def manifest(self) -> Manifest:
        """The latest commit, refused if it was made under settings that give it another meaning."""
        finish_swap(self.state)
        manifest, fingerprint = read_manifest(self.log), self.settings.fingerprint()
        if changed := differing(manifest.fingerprint, fingerprint):
            raise ClickloomError(
                f"The state in {self.state} was built with other values of {', '.join(changed)}. "
                "Put those settings back (log/manifest.json lists them under shape), "
                "or run `clickloom rebuild` to recompute it from the log."
            )
        return manifest

    def require_matrix(self) -> None:
        """Without its folder, every similarity would read as null."""
        if not self.matrix.exists() and read_manifest(self.log).tables:
            raise DamageError(self.matrix, "it is missing", REBUILD)

    @contextmanager
    def writer_lock(self) -> Iterator[None]:
        self.state.mkdir(exist_ok=True)
        with try_exclusive(self.state / "writer.lock") as taken, shared(self.folder):
            if not taken:
                raise ClickloomError(
                    f"Another writer (ingest or worker) is running on {self.folder}. "
                    "Wait for it to finish, or stop it."
                )
            finish_swap(self.state)
            if not self.log.exists():  # it will hold users and their queries
                with suppress(PermissionError):  # another's folder, such as a mounted volume
                    self.state.chmod(self.state.stat().st_mode & ~stat.S_IRWXO)
            yield

    def require_no_writer(self) -> None:
        """Not even one whose state folder has been moved away, which would write into the next."""
        if is_shared(self.folder):
            raise ClickloomError(f"A writer is still running on {self.folder}. Stop it first.")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Room for large temporary files. What a killed job leaves is removed by the next."""
        parent = self.state / "scratch"
        parent.mkdir(parents=True, exist_ok=True)
        for lock in parent.glob("*/held"):
            with suppress(FileNotFoundError), try_exclusive(lock) as abandoned:
                if abandoned:
                    shutil.rmtree(lock.parent, ignore_errors=True)
        with (
            TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as name,
            try_exclusive(Path(name, "new")),
        ):
            Path(name, "new").rename(Path(name, "held"))
            yield Path(name)
