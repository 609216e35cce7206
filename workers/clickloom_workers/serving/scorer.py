"""From a request to its scores."""

import time
from operator import attrgetter

import numpy as np

from clickloom_featurestore.features.assembler import Features
from clickloom_featurestore.features.online import Columns, OnlineReader
from clickloom_featurestore.project import Project
from clickloom_featurestore.registry.live_model import LiveModel, VersionedModel
from clickloom_featurestore.settings.families import AD_FIELDS, CONTEXT_FIELDS
from clickloom_featurestore.storage.keys import as_text
from clickloom_models.click.model import ClickModel
from clickloom_models.errors import ClickloomError
from clickloom_models.feature_rows import FeatureRows
from clickloom_workers.serving.auction import run_auction
from clickloom_workers.serving.messages import (
    Ad,
    Explanation,
    Ready,
    Request,
    ScoredAd,
    Scores,
    request_attributes,
)

_AD_COLUMNS = ("ad_id", *AD_FIELDS)
_ad_values = attrgetter(*_AD_COLUMNS, "bid")
_MADE_UP = {name: ["0"] for name in ("query", "user_id", "ad_id")}
_REOPEN_S = 1.0


class BadRequestError(ClickloomError):
    """The caller's mistake, where other errors are the server's state."""


class Scorer:
    def __init__(self, project: Project) -> None:
        self._project, self._model = project, LiveModel(project.models)
        self._reader: OnlineReader | None = None
        self._reopen_at_s = 0.0
        self._failed: Columns | None = None  # the last lookup that the state could not answer
        attributes = request_attributes(project.settings.attributes)
        self._shared = ("query", "user_id", *CONTEXT_FIELDS, *attributes)

    def check(self) -> Ready:
        """Take a made-up ad through every step, which also compiles them."""
        if self._failed is not None:  # damage may touch only some keys
            self._read(self._failed)
            self._failed = None
        features = self._read(_MADE_UP)
        live = self._live()
        live.model.predict(features.for_model())
        return Ready(live.version, _age_s(features))

    def score(self, request: Request) -> Scores:
        if not request.ads:
            ready = self.check()
            return Scores(ready.model_version, ready.data_age_seconds, [])
        live = self._live()
        version, model = live.version, live.model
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
        features = self._read(columns, request.position)
        rows = features.for_model()
        probabilities = model.predict(rows)
        ids = (ad_id or None for ad_id in columns["ad_id"])
        scores = Scores(
            version,
            _age_s(features),
            list(map(ScoredAd, ids, probabilities.tolist(), strict=False)),
        )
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

    def _read(self, columns: Columns, position: int = 1) -> Features:
        try:
            if self._reader is None:
                self._reader = OnlineReader(self._project)
            return self._reader.read(columns, position)
        except ClickloomError:
            self._failed = columns
            if time.monotonic() >= self._reopen_at_s:  # a repair replaces the files that it holds
                self._reader, self._reopen_at_s = None, time.monotonic() + _REOPEN_S
            raise

    def _live(self) -> VersionedModel:
        if (live := self._model.current()) is None:
            raise ClickloomError("There is no model to score with yet. Run `clickloom train`.")
        return live


def _age_s(features: Features) -> float:
    """Online features carry the time of the newest event counted, so this costs no read."""
    if not (newest_us := features.times_us.item(0)):
        raise ClickloomError(
            "No events have been counted yet. Run `clickloom ingest`, or wait for the worker."
        )
    return round(max(time.time() - newest_us / 1e6, 0.0), 3)


def _explanations(model: ClickModel, rows: FeatureRows) -> list[Explanation]:
    found = model.explain(rows)
    names, explanations = np.array(found.names, object), []
    for effects in found.contributions.T:
        largest = np.argsort(-np.abs(effects), kind="stable")[: np.count_nonzero(effects)]
        named = zip(names[largest].tolist(), effects[largest].tolist(), strict=True)
        explanations.append(Explanation(found.base, dict(named)))
    return explanations
