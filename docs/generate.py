"""`python -m docs.generate` writes the pages that follow from the code."""

from itertools import groupby
from pathlib import Path

from clickloom_featurestore.features.views import COMPUTED_VIEWS, DERIVED_VIEWS, declared_views
from clickloom_featurestore.settings.loading import known_settings, make_settings
from clickloom_workers.jobs.init import describe

FOLDER = Path(__file__).parent

_SETTINGS = """\
# Settings

`clickloom init` writes these to `clickloom.toml`, commented out. A variable overrides the file:
`CLICKLOOM_COUNTERS__HALF_LIFE=none` sets `counters.half_life`. Durations are written as `"30m"` or
`"7d"`, and sizes as `"512MiB"`. An unknown key is an error that names the nearest known one.

`attributes`, the families, `counters.half_life`, `counters.positions` and [some of the embedding's
settings](embeddings.md#settings) shape the stored state. After changing one, run
[`rebuild`](state.md).
"""

_FEATURES = """\
# Features

A feature has one name in Feast, `lookup`, `export` and the model. It is null where a field that it
needs is missing, or its key has never been seen. These are the defaults.

## Query keys

Queries share their counters if they differ only in these ways, in events and lookups alike. The log
keeps each as it was typed.

| Difference | Example |
|---|---|
| Case, spacing and compatibility forms (NFKC) | `Straße  X` is `strasse x` |
| Apostrophes | `men's` may be typed with a curly quote, a backtick, an accent or a prime |
| Default-ignorable characters | Zero-width spaces, soft hyphens and bidi marks are dropped |
| A dotted capital I | `İstanbul` is `istanbul`. The dotless i stays a letter of its own |

## Counters

Each family has the view `<family>_stats`, with these features:

| Feature | Is |
|---|---|
| `<family>_impressions`, `<family>_clicks` | Sums that halve every half-life |
| `<family>_expected_clicks` | Each position's impressions, times the overall click rate there |
| `<family>_coec` | (clicks + k) / (expected clicks + k); k is `counters.prior_clicks` |
| `<family>_ctr_p<position>` | With `ctr_by_position`, as in `query_ad`: each slot's click rate |

Add a family, or remove one, in `clickloom.toml`:

```toml
[counters.families]
geo_ad = ["geo", "ad_id"]
query_today = { fields = ["query"], half_life = "12h", ctr_by_position = true }
user_query_url = []
```
"""

_DERIVED = """\
## Smoothed COECs and exposures

The click model derives these from the counters. Feast serves them, online and in history, so that
your own model can use them too. `export --predict` has the same values.

| Feature | Is |
|---|---|
| `<family>_smoothed_coec` | (clicks + k * parent's COEC) / (expected clicks + k) |
| `<family>_exposure` | Expected clicks per impression, which tells how high the ads stood |

`model.parents` names each family's parent, whose own COEC is smoothed first, and k is
`model.parent_clicks`. An unseen key takes its parent's value.

Both are computed in single precision, with the settings that the live model was trained with. A
feature that this model lacks is null, as when its training rows never had the family's field. With
no model, the current settings apply. `preset = "paper"` has neither view.
"""

_ADDING = """\
## Adding a feature in code

Declare a `View` in `COMPUTED_VIEWS`, in `featurestore/clickloom_featurestore/features/views.py`:

```py
def _ad_ctr(inputs: Inputs, features: Features) -> Array:
    return (features.column("ad_clicks") / features.column("ad_impressions"))[None]


View("ad_rates", "The ad's raw click rate", ("ad_ctr",), _ad_ctr, needs=("ad_stats",))
```

The function returns an array of [feature, row], with NaN for null. `needs` names the earlier views
that it reads. `fields` names the fields that it reads, as `features.hashes`, `inputs.texts` or
`inputs.urls`. The view's Feast keys follow from those two.

The feature is then in `lookup`, `/score`, history and `export`. Feast has it after `feast apply`,
and the model after the next `clickloom train`.
"""


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    return "\n".join(lines + [f"| {' | '.join(row)} |" for row in rows]) + "\n"


def _code(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def settings_page() -> str:
    parts = [_SETTINGS]
    for table, settings in groupby(known_settings(), lambda each: each[0].rpartition(".")[0]):
        described = ((field.name, *describe(field)) for _, field in settings)
        rows = [(f"`{name}`", f"`{default}`", meaning) for name, meaning, default in described]
        parts += [f"## `[{table}]`\n"] * bool(table) + [_table(("Key", "Default", "Meaning"), rows)]
    return "\n".join(parts)


def features_page() -> str:
    settings = make_settings({})
    families = [
        (f"`{name}`", _code(family.fields), str(family.half_life))
        for name, family in settings.families.items()
    ]
    others = [(f"`{view.name}`", _code(view.features)) for view in COMPUTED_VIEWS]
    derived = [(f"`{n}`", _code(declared_views(settings)[n].features)) for n in DERIVED_VIEWS]
    others.append(("`text_similarity`", "The similarities, prefixed `text_`, for any text"))
    others.append(("`prediction`", "`click_probability` at the top position, `model_version`"))
    return "\n".join(
        [
            _FEATURES,
            _table(("Family", "Fields", "Half-life"), families),
            "## Text and prediction\n",
            _table(("View", "Features"), others),
            "[Embeddings](embeddings.md) defines the text features, and [the model](model.md) what "
            "it derives from all of these.\n",
            _DERIVED,
            _table(("View", "Features"), derived),
            _ADDING,
        ]
    )


PAGES = {"settings.md": settings_page, "features.md": features_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (FOLDER / name).write_text(page())
