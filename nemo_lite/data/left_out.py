"""`data.max_left_out`: how many of its rows a source may lose."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from nemo_lite.config.schema import DataSettings
from nemo_lite.data.rows.table import Rows
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class LeftOut:
    """The rows that one source loses."""

    source: str
    count: int
    total: int
    commonest_reason: str

    def refusal(self, data: DataSettings) -> str | None:
        if self.count / self.total <= data.max_left_out:
            return None
        return (
            f"{self.source} loses {self.count:,} of its {self.total:,} rows, which is more than "
            f"data.max_left_out={data.max_left_out:g} allows. The commonest reason: {self.commonest_reason}."
        )


def left_out_by_source(key: str, rows: Rows, reasons: Mapping[int, str]) -> list[LeftOut]:
    """`reasons` maps the number of each row that is left out to the reason."""
    found, stops = [], [*rows.source_starts[1:], len(rows)]
    for name, start, stop in zip(rows.source_names, rows.source_starts, stops, strict=True):
        if counts := Counter(reason for row, reason in reasons.items() if start <= row < stop):
            found.append(LeftOut(f"{key}: {name}", counts.total(), stop - start, counts.most_common(1)[0][0]))
    return found


def check_left_out(key: str, rows: Rows, reasons: Mapping[int, str], data: DataSettings) -> None:
    for left_out in left_out_by_source(key, rows, reasons):
        if refusal := left_out.refusal(data):
            raise NemoLiteError(refusal)
