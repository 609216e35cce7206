"""The join and the counter features written slowly and plainly, from the papers' definitions.

It shares no code with the product. Events are dictionaries as they would be in a clean JSON file.
"""

import math
import unicodedata
from bisect import bisect_right
from collections import defaultdict
from datetime import datetime
from functools import cached_property

import numpy as np

AD_FIELDS = [
    "title",
    "description",
    "url",
    "bid_term",
    "ad_group_id",
    "campaign_id",
    "advertiser_id",
]
FLOOR = 2**-10


def time_us(stamp):
    if isinstance(stamp, str):
        return round(datetime.fromisoformat(stamp).timestamp() * 1000) * 1000
    return stamp * 1000


def identity(event):
    return event.get("impression_id") or (event["request_id"], str(event["ad_id"]))


def flatten(events):
    for event in events:
        event = {name: value for name, value in event.items() if value not in (None, "")}
        event["time_us"] = time_us(event["timestamp"])
        if event["type"] == "request":
            for position, ad in enumerate(event.pop("ads"), 1):
                yield event | {"type": "impression", "position": position} | ad
        else:
            yield event


def join(events, window_us, skew_us):
    """The impressions in time order, each once, completed, and with `click_us` if clicked."""
    order = {"ad": 0, "impression": 1, "click": 2}
    events = sorted(flatten(events), key=lambda event: (event["time_us"], order[event["type"]]))
    catalogue, impressions = defaultdict(dict), {}
    for event in events:
        if event["type"] == "ad" or (
            event["type"] == "impression" and identity(event) not in impressions
        ):
            known = catalogue[str(event["ad_id"])]
            known.update({name: event[name] for name in AD_FIELDS if name in event})
            if event["type"] == "impression":
                impressions[identity(event)] = event | known
    for event in events:
        if event["type"] == "click" and (impression := impressions.get(identity(event))):
            delay_us = event["time_us"] - impression["time_us"]
            if -skew_us <= delay_us <= window_us:
                impression.setdefault("click_us", event["time_us"])
    return list(impressions.values())


def field_value(row, name):
    if name == "age_band":
        return bisect_right([18, 25, 35, 45, 55, 65], int(row["age"])) if "age" in row else None
    value = row.get(name)
    if name == "query" and value:
        value = unicodedata.normalize("NFKC", value).casefold()
        for typed, plain in (("\u2019", "'"), ("`", "'"), ("\u200b", ""), ("i\u0307", "i")):
            value = value.replace(typed, plain)
        return " ".join(value.split()) or None
    if isinstance(value, list):
        return ",".join(sorted(value)) or None
    return None if value in (None, "") else str(value)


class Reference:
    def __init__(self, events, settings):
        self.settings, self.families = settings, settings.families
        self.impressions = join(events, settings.join.window.us, settings.join.skew.us)
        self.newest_us = max(max(i["time_us"], i.get("click_us", 0)) for i in self.impressions)
        self._times_us = np.array([i["time_us"] for i in self.impressions])
        self._clicks_us = np.array([i.get("click_us", math.inf) for i in self.impressions])
        firsts = settings.counters.positions
        self._slots = np.array([bisect_right(firsts, i["position"]) - 1 for i in self.impressions])
        self._rates = {}

    def key(self, family, row):
        parts = [field_value(row, field) for field in self.families[family].fields]
        return None if None in parts else (family, *parts)

    @cached_property
    def _by_key(self):
        """The numbers of each key's impressions."""
        fields = {field for family in self.families.values() for field in family.fields}
        values = {field: [field_value(row, field) for row in self.impressions] for field in fields}
        found = defaultdict(list)
        for name, family in self.families.items():
            columns = (values[field] for field in family.fields)
            for number, parts in enumerate(zip(*columns, strict=True)):
                found[name, *parts].append(number)
        return found

    def sums(self, numbers, before_us, now_us, half_life_us):
        """Decayed impressions and clicks for each position slot."""
        numbers = np.asarray(numbers, int)
        numbers = numbers[self._times_us[numbers] < before_us]
        shown = 0.5 ** ((now_us - self._times_us[numbers]) / (half_life_us or math.inf))
        clicked = shown * (self._clicks_us[numbers] < before_us)
        slots, count = self._slots[numbers], len(self.settings.counters.positions)
        return [np.bincount(slots, weights, count).tolist() for weights in (shown, clicked)]

    def rates(self, before_us, now_us):
        if before_us not in self._rates:
            half_life_us = self.settings.counters.half_life.us
            every = np.arange(len(self.impressions))
            shown, clicked = self.sums(every, before_us, now_us, half_life_us)
            self._rates[before_us] = [
                c / i if i else 0 for c, i in zip(clicked, shown, strict=True)
            ]
        return self._rates[before_us]

    def features(self, row, at_us=None):
        """As of a past moment, or with every event counted. A null feature is NaN."""
        before_us, now_us = (math.inf, self.newest_us) if at_us is None else (at_us, at_us)
        prior, rates, found = self.settings.counters.prior_clicks, self.rates(before_us, now_us), {}
        for name, family in self.families.items():
            numbers = self._by_key.get(self.key(name, row), [])
            shown, clicked = self.sums(numbers, before_us, now_us, family.half_life.us)
            expected = sum(count * rate for count, rate in zip(shown, rates, strict=True))
            values = {
                "coec": (sum(clicked) + prior) / (expected + prior)
                if expected + prior
                else math.nan,
                "expected_clicks": expected,
                "impressions": sum(shown),
                "clicks": sum(clicked),
            }
            if family.ctr_by_position:
                for first, i, c in zip(
                    self.settings.counters.positions, shown, clicked, strict=True
                ):
                    values[f"ctr_p{first}"] = c / i if i >= FLOOR else math.nan
            for statistic, value in values.items():
                found[f"{name}_{statistic}"] = value if sum(shown) >= FLOOR else math.nan
        return found
