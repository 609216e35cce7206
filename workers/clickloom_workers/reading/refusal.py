"""The validation errors for which a whole file is refused, once it has been read."""

import re
from pathlib import PurePath

from clickloom_workers.events.batch import Kind
from clickloom_workers.events.decoding import AMBIGUOUS_DATE, POSITION_ZERO
from clickloom_workers.events.faults import NEW_HEADER, NOT_UTF8, quoted
from clickloom_workers.reading import suggestions
from clickloom_workers.reading.content import TextContent
from clickloom_workers.reading.file_reader import FileReader

_CLICK_WORD = re.compile(r"(?<![a-z])clicks?(?![a-z])")


def refusal_of(file: FileReader) -> str | None:
    causes, content = file.causes, file.content
    if causes[NEW_HEADER.cause]:
        cause = NEW_HEADER.cause
    elif 2 * causes.total() > file.records:
        cause = causes.most_common(1)[0][0]
    elif causes[AMBIGUOUS_DATE] > max(1, file.records // 100):
        cause = AMBIGUOUS_DATE
    elif file.top.seems_zero():
        cause = POSITION_ZERO
    elif (
        causes[NOT_UTF8.cause]
        and isinstance(content, TextContent)
        and content.has_legacy_encoding()
    ):
        cause = NOT_UTF8.cause
    else:
        return file.top.missing_zero_error(content.name) or _clicks_error(file)
    return (
        f"{file.examples[cause]}\n{causes[cause]:,} of {file.records:,} records read have this "
        "fault."
    )


def _clicks_error(file: FileReader) -> str | None:
    """An error if clicks seem to be missed or invented. Ingesting again could not mend that."""
    name, shown, clicks = file.content.name, file.kinds[Kind.IMPRESSION], file.kinds[Kind.CLICK]
    if file.was_read_before or bool(shown) == bool(clicks) or "clicked" in file.fields():
        return None
    if shown and file.layout.paths["clicked"] and (label := suggestions.label_in(file.unused())):
        return (
            f"{name} has no clicks, but a column {quoted(label)} that is not read. Set "
            f'input.fields.clicked = {quoted(label)}, or to "" to leave it out.'
        )
    if not file.has_untyped or file.default_kind() == Kind.CLICK:
        return None
    path = PurePath(name.lower())
    named_for_impressions = "impression" in path.name
    named_for_clicks = _CLICK_WORD.search(path.name) or "clicks" in path.parent.parts[-2:]
    if shown and named_for_clicks and not named_for_impressions:
        return (
            f"{name} is named for clicks, but has positions or queries as impressions do. "
            'Add it to input.click_files, or put "impressions" in its name.'
        )
    if clicks and not named_for_clicks:
        position = suggestions.suggest_fields(["position"], file.unused()).get("position")
        if position or named_for_impressions:
            return (
                f"{name} has no position, so its records would be clicks. Set "
                f"input.fields.position{f' = {quoted(position)}' if position else ''} if they "
                "are impressions, or else add it to input.click_files."
            )
    return None
