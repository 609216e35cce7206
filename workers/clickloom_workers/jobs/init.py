"""Making a project folder."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
from msgspec.inspect import Field, Metadata

from clickloom_featurestore.project import Project
from clickloom_featurestore.settings.loading import CONFIG_FILE, known_settings
from clickloom_workers.jobs.configure import as_toml, with_settings

_HEADER = """\
# clickloom's settings, each shown with its default. To change one, remove the # before it.
# Or paste its table, such as [kafka], at the end; then all of that table's keys go there.
# A variable such as CLICKLOOM_COUNTERS__HALF_LIFE=none overrides this file.
"""


def describe(field: Field) -> tuple[str, str]:
    """A setting's meaning, and its default as TOML."""
    assert isinstance(field.type, Metadata) and field.type.extra_json_schema
    default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return field.type.extra_json_schema["description"], as_toml(default)


def commented_settings() -> str:
    """Keys are dotted so that users can paste tables from the docs: TOML allows a table once."""
    lines = [_HEADER]
    for _, settings in groupby(known_settings(), lambda each: each[0].rpartition(".")[0]):
        for key, field in settings:
            meaning, default = describe(field)
            lines += [f"## {meaning}", f"# {key} = {default}"]
        lines.append("")
    return "\n".join(lines)


def init_project(folder: Path, settings: Mapping[str, Any] | None = None) -> Project:
    """Files that exist are kept, so this also applies the Feast repo again.

    `settings`, by dotted key or in nested tables, are written to clickloom.toml if all are valid.
    """
    path = folder / CONFIG_FILE
    if settings or not path.exists():
        if path.exists():
            Project.open(folder)  # explains a file that is not valid
        text = path.read_text("utf-8-sig") if path.exists() else commented_settings()
        text = with_settings(text, settings or {})
        folder.mkdir(parents=True, exist_ok=True)
        path.touch(0o660)  # it may come to hold passwords
        path.write_text(text, "utf-8")
    project = Project.open(folder)
    from clickloom_featurestore.feast_plugin.repo import create_repo  # Feast takes seconds

    create_repo(project)
    return project
