"""`/score` with no server."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from clickloom_featurestore.project import Project
from clickloom_workers.serving.messages import Scores, request_type
from clickloom_workers.serving.scorer import BadRequestError, Scorer


class InProcessScorer:
    """Request and answer pass through JSON, so that they are checked and given as over HTTP."""

    def __init__(self, project: Project) -> None:
        self._scorer = Scorer(project)
        self._decoder = msgspec.json.Decoder(request_type(project.settings.attributes))

    def score(self, request: Mapping[str, Any]) -> Scores:
        try:
            asked = self._decoder.decode(msgspec.json.encode(request, enc_hook=_to_builtin))
        except (ValueError, TypeError) as error:
            raise BadRequestError(f"Cannot score this request: {error}.") from None
        return msgspec.json.decode(msgspec.json.encode(self._scorer.score(asked)), type=Scores)


def _to_builtin(value: Any) -> Any:
    for method in ("tolist", "as_py"):  # NumPy's and pandas' values, and Arrow's
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, Iterable):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"{type(value).__name__} is not text, a number or a list")
