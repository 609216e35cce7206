"""The words nearest to a text."""

from clickloom_featurestore.embedding.matrix import MatrixReader
from clickloom_featurestore.project import Project
from clickloom_models.errors import ClickloomError


def neighbors(project: Project, text: str, count: int) -> list[tuple[str, float]]:
    """Each word with its cosine, the nearest first."""
    if count < 1:
        raise ClickloomError(f"count is {count}. Ask for at least one word.")
    project.manifest()  # refuses state that was built with other settings
    if not (nearest := MatrixReader(project.matrix).neighbors(text, count)):
        raise ClickloomError(
            f"No word of {text!r} has a vector. A word gets one when it has been in "
            f"{project.settings.embedding.min_count} impressions (embedding.min_count)."
        )
    return nearest
