"""The validation errors for which a whole file is refused, once it has been read."""

import re
from pathlib import PurePath

from clickloom_workers.events.batch import Kind
from clickloom_workers.events.decoding import AMBIGUOUS_DATE, POSITION_ZERO
from clickloom_workers.events.faults import NOT_UTF8, quoted
from clickloom_workers.events.kinds import NO_TYPE
from clickloom_workers.reading.file_reader import FileReader
from clickloom_workers.reading.suggestions import LABELS, aliases_of, named, unused_columns
from clickloom_workers.reading.tables import BACKSLASH, NEW_HEADER

# With this many impressions at one position, its neighbour must have some too.
_TELLING_IMPRESSIONS = 20
_CLICK_WORD = re.compile(r"(?<![a-z])clicks?(?![a-z])")


def refusal_of(file: FileReader, *, is_new: bool) -> str | None:
    causes, name, ambiguities = file.causes, file.content.name, file.decoder.ambiguities
    assumed_top = file.layout.first_position if file.input.first_position == "format" else None
    # The most records that may have each fault. More point to a setting, and not to damage.
    allowed = {
        NEW_HEADER.cause: 0,
        BACKSLASH.cause: 0,
        AMBIGUOUS_DATE: max(1, file.records // 100),
        NO_TYPE: max(1, file.records // 1000),
        POSITION_ZERO: max(1, file.positions[1] / 2) if assumed_top == 1 else file.records,
    }
    if is_new and (error := _counts_error(file)):
        return error
    if file.table and not file.paths_read:
        return f"{name} has no known column. Set input.fields, or with no header, input.columns."
    if over := [cause for cause, most in allowed.items() if causes[cause] > most]:
        cause = over[0]
    elif 2 * causes.total() > file.records:
        cause = causes.most_common(1)[0][0]
    elif causes[NOT_UTF8.cause] and file.content.has_legacy_encoding():
        cause = NOT_UTF8.cause
    elif assumed_top == 0 and not file.positions[1] and file.positions[2] >= _TELLING_IMPRESSIONS:
        return (
            f"{name} has {file.positions[2]:,} impressions at position 1 and none at 0, which is "
            "taken for the top. Set input.first_position to 1 or to 0."
        )
    elif file.decoder.misread:
        return f"{name}: {ambiguities[min(file.decoder.misread)]}"
    else:
        return _clicks_error(file) if is_new and file.kinds[Kind.IMPRESSION] else None
    count = f"{causes[cause]:,} of {file.records:,} records read have this fault."
    return f"{file.examples[cause]}\n{count}"


def _counts_error(file: FileReader) -> str | None:
    is_one_each = file.kinds[Kind.AD] or "impression_id" in file.paths_read
    unused = [] if is_one_each or "impressions" in file.layout.mapped else unused_columns(file)
    clicks = named(aliases_of("clicks"), unused) or min(file.paths_read.get("clicked", [""]))
    if not (clicks and (shown := named(aliases_of("impressions"), unused))):
        return None
    return (
        f"{file.content.name} seems to hold counts. Set input.fields.impressions = {quoted(shown)} "
        f'and input.fields.clicks = {quoted(clicks)}, or the first to "" if it does not.'
    )


def _clicks_error(file: FileReader) -> str | None:
    """An error if clicks seem to be missed. Ingesting again could not mend that."""
    name, path = file.content.name, PurePath(file.content.name.lower())
    if file.kinds[Kind.CLICK] or file.paths_read.keys() & {"clicked", "impressions"}:
        return None
    is_untyped = "type" not in file.paths_read and "ads" not in file.paths_read
    suspects: dict[str, tuple[str, ...]] = {"clicked": LABELS}
    if is_untyped and b"click" in file.content.head(1 << 16).lower():
        suspects["type"] = aliases_of("type")
    for field, aliases in suspects.items():
        if file.layout.paths[field] and (column := named(aliases, unused_columns(file))):
            return (
                f"{name} has no clicks, but a column {quoted(column)} that is not read. Set "
                f'input.fields.{field} = {quoted(column)}, or to "" to leave it out.'
            )
    is_named = _CLICK_WORD.search(path.name) or "clicks" in path.parent.parts[-2:]
    if is_untyped and is_named and "impression" not in path.name:
        return (
            f"{name} is named for clicks, but has positions or queries as impressions do. "
            'Add it to input.click_files, or put "impressions" in its name.'
        )
    return None
