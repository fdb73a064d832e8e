"""Files, saved data sets and hub data sets, as rows with our field names."""

from nemo_lite.data.rows.fields import as_bool
from nemo_lite.data.rows.table import Row, Rows, read_rows, source_stamp

__all__ = ["Row", "Rows", "as_bool", "read_rows", "source_stamp"]
