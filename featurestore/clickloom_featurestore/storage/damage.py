"""Damage to stored files: the error that names it, and the note by which `status` learns of it."""

from contextlib import suppress
from pathlib import Path

from clickloom_models.errors import ClickloomError

REBUILD = "Run `clickloom rebuild` to make it again from the log."
RESTORE = "Stop any writer, move the state folder away, and `clickloom restore` a backup."
RESTORE_OR_DROP = f"{RESTORE} With no backup, `clickloom rebuild --allow-loss` goes on without it."


class DamageError(ClickloomError):
    def __init__(self, path: Path | str, cause: str, remedy: str) -> None:
        super().__init__(path, cause, remedy)
        self.path, self.cause, self.remedy = path, cause, remedy

    def __str__(self) -> str:
        return f"{self.path} is damaged ({self.cause}). {self.remedy}"


def _note_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.damaged")


def noted(path: Path, cause: str, remedy: str) -> DamageError:
    """For a file or database that may be too large for `status` to read through."""
    with suppress(OSError):  # a reader may have no right to write
        _note_of(path).write_text(f"{cause}\n{remedy}")
    return DamageError(path, cause, remedy)


def raise_if_noted(path: Path) -> None:
    with suppress(FileNotFoundError):
        cause, _, remedy = _note_of(path).read_text(errors="replace").rpartition("\n")
        raise DamageError(path, cause, remedy)


def clear_note(path: Path) -> None:
    with suppress(OSError):
        _note_of(path).unlink()
