"""From a request to its scores."""

from operator import attrgetter

import numpy as np

from clickloom_featurestore.families import AD_FIELDS, CONTEXT_FIELDS
from clickloom_featurestore.keys import as_text
from clickloom_featurestore.online import OnlineReader
from clickloom_featurestore.project import Project
from clickloom_models.click.model import ClickModel
from clickloom_models.errors import ClickloomError
from clickloom_models.feature_rows import FeatureRows
from clickloom_workers.serving.auction import run_auction
from clickloom_workers.serving.messages import (
    Ad,
    Explanation,
    Request,
    ScoredAd,
    Scores,
    request_attributes,
)

_AD_COLUMNS = ("ad_id", *AD_FIELDS)
_ad_values = attrgetter(*_AD_COLUMNS, "bid")


class BadRequestError(ClickloomError):
    """The caller's mistake, where other errors are the server's state."""


class Scorer:
    def __init__(self, project: Project) -> None:
        self._reader = OnlineReader(project)
        attributes = request_attributes(project.settings.attributes)
        self._shared = ("query", "user_id", *CONTEXT_FIELDS, *attributes)

    def check(self) -> int:
        """Take a made-up ad through every step, which also compiles them. Returns the version."""
        features = self._reader.read({name: ["0"] for name in ("query", "user_id", "ad_id")})
        version, model = self._live()
        model.predict(features.for_model())
        return version

    def score(self, request: Request) -> Scores:
        version, model = self._live()
        if not request.ads:
            return Scores(version, [])
        ads = [ad if isinstance(ad, Ad) else Ad(ad) for ad in request.ads]
        *given, bids = zip(*map(_ad_values, ads), strict=True)
        if 0 < bids.count(None) < len(bids):
            raise BadRequestError(f"ads[{bids.index(None)}] has no bid. Give all a bid, or none.")
        columns = {
            name: list(map(as_text, values))
            for name, values in zip(_AD_COLUMNS, given, strict=True)
            if name == "ad_id" or values.count(None) < len(ads)
        }
        for name in self._shared:
            if (value := getattr(request, name, None)) is not None:
                columns[name] = [as_text(value)] * len(ads)
        features = self._reader.read(columns, request.position)
        rows = features.for_model()
        probabilities = model.predict(rows)
        ids = (ad_id or None for ad_id in columns["ad_id"])
        scores = Scores(version, list(map(ScoredAd, ids, probabilities.tolist())))
        if bids[0] is not None:
            order, costs = run_auction(np.array(bids, np.float64), probabilities)
            ranks, scores.order = np.argsort(order) + 1, order.tolist()
            for ad, rank, cost in zip(scores.ads, ranks.tolist(), costs.tolist(), strict=True):
                ad.rank, ad.cost_per_click = rank, cost
        if request.features:  # NaN is written as null
            for ad, values in zip(scores.ads, features.values.T.tolist(), strict=True):
                ad.features = dict(zip(features.names, values, strict=True))
        if request.explain:
            for ad, explanation in zip(scores.ads, _explanations(model, rows), strict=True):
                ad.explanation = explanation
        return scores

    def _live(self) -> tuple[int, ClickModel]:
        if (live := self._reader.model.current()) is None:
            raise ClickloomError("There is no model to score with yet. Run `clickloom train`.")
        return live


def _explanations(model: ClickModel, rows: FeatureRows) -> list[Explanation]:
    found = model.explain(rows)
    names, explanations = np.array(found.names, object), []
    for effects in found.contributions.T:
        largest = np.argsort(-np.abs(effects), kind="stable")[: np.count_nonzero(effects)]
        named = zip(names[largest].tolist(), effects[largest].tolist(), strict=True)
        explanations.append(Explanation(found.base, dict(named)))
    return explanations
