"""Which reader a file's name asks for."""

from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath

from nemo_lite.data.readers.arrow_files import read_arrow, read_parquet
from nemo_lite.data.readers.csv_files import read_csv
from nemo_lite.data.readers.json_files import read_json
from nemo_lite.data.readers.reading import COMPRESSIONS, Reading, Records
from nemo_lite.data.readers.text_files import read_text
from nemo_lite.data.readers.xlsx_files import read_xlsx
from nemo_lite.support.errors import NemoLiteError

type Reader = Callable[[Path, str, Reading], Records]

_TEXT: dict[str, Reader] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": partial(read_csv, delimiters="\t,;|"),  # In a tie, the first delimiter wins.
    ".txt": read_text,
}
READERS: dict[str, Reader] = {
    **_TEXT,
    **{suffix + compression: reader for suffix, reader in _TEXT.items() for compression in COMPRESSIONS},
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".xlsx": read_xlsx,
}


def suffix_of(name: str) -> str:
    suffixes = PurePath(name.lower()).suffixes
    return "".join(suffixes[-2:] if suffixes and suffixes[-1] in COMPRESSIONS else suffixes[-1:])


def reader_for(key: str, name: str) -> Reader:
    if reader := READERS.get(suffix_of(name)):
        return reader
    raise NemoLiteError(
        f"{key}: {name} is in no format that is read. A file's name ends in .parquet, .arrow, .xlsx or "
        f"one of {', '.join(_TEXT)}; these may be followed by {', '.join(COMPRESSIONS)}."
    )
