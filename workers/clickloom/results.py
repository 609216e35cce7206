"""Results that need another form in a notebook than their jobs give them."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl

    from clickloom_workers.evaluation import job


@dataclass(frozen=True)
class Report:
    """One page of charts, with no script and no outside file. A notebook displays it."""

    html: str = field(repr=False)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page, to open in a browser."""
        Path(path).expanduser().write_text(self.html, "utf-8")

    def __repr__(self) -> str:
        return '<clickloom.Report: show it in a notebook, or call .save("report.html")>'

    def _repr_html_(self) -> str:
        # An iframe keeps the page's styles from changing the notebook's.
        page = self.html.replace("&", "&amp;").replace('"', "&quot;")
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe title="clickloom report" sandbox style="{style}" srcdoc="{page}"></iframe>'


@dataclass(frozen=True)
class Evaluation:
    """Quality on the last quarter of the log. Each gain has a paired 95% interval."""

    scores: pl.DataFrame
    """One row for the baseline, and one for each embedding method with its gain over it."""
    slices: pl.DataFrame
    """The same by `history`: how often the query and ad had been shown together before."""
    groups: pl.DataFrame
    """What each group of features adds to all the others."""
    negative_weight: float
    """The `embedding.negative_weight` that the joint methods used."""

    @classmethod
    def of(cls, found: job.Evaluation) -> Evaluation:
        slices = (
            {"history": part.history} | asdict(score)
            for part in found.slices
            for score in part.scores
        )
        return cls(
            _flat_frame(map(asdict, found.scores)),
            _flat_frame(slices),
            _flat_frame(map(asdict, found.groups)),
            found.negative_weight,
        )

    def __repr__(self) -> str:
        return f"<clickloom.Evaluation: .scores, .slices and .groups>\n{self.scores}"

    def _repr_html_(self) -> str:
        return self.scores._repr_html_()


def _flat_frame(records: Iterable[dict[str, Any]]) -> pl.DataFrame:
    """Each measure of quality and gain is a column. An interval adds NAME_low and NAME_high."""
    import polars as pl

    rows = []
    for row in records:
        row |= row.pop("quality", {})
        for name, interval in (row.pop("gain") or {}).items():
            row[name] = interval.pop("estimate")
            row |= {f"{name}_{end}": value for end, value in interval.items()}
        rows.append(row)
    return pl.DataFrame(rows, infer_schema_length=None).fill_nan(None)
