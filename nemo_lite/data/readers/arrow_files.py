"""Parquet files, Arrow files and saved data sets, as plain JSON values."""

import base64
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from nemo_lite.data.readers.reading import Reading, Records
from nemo_lite.data.values import FAULTS, cause_of, parse_embedded
from nemo_lite.support.errors import NemoLiteError

BATCH_ROWS = 256
_SPLIT_WORD = re.compile(r"(?<![a-z])(?:train(?:ing)?|val(?:id|idation)?|dev|eval|test)(?![a-z])")


def read_parquet(path: Path, name: str, reading: Reading) -> Records:
    # With a buffer, a file that is one large row group is not read whole.
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from _records(file.iter_batches(BATCH_ROWS, use_threads=False), name)


def parquet_parts(folder: Path) -> list[Path]:
    """The files of a folder that holds one table, as Spark, Dask and Arrow write it. Otherwise none."""
    paths = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    # Names such as _SUCCESS and .part-0.crc are the writer's bookkeeping.
    paths = [path for path in paths if not any(name.startswith(("_", ".")) for name in path.parts)]
    are_parts = all(
        path.suffix == ".parquet" and all("=" in name for name in path.parts[:-1]) for path in paths
    )
    splits = {tuple(_SPLIT_WORD.findall(str(path).lower())) for path in paths}
    return [folder / path for path in paths] if are_parts and len(splits) == 1 else []


def read_parquet_folder(path: Path, name: str, reading: Reading) -> Records:
    from pyarrow import dataset

    files = [str(file) for file in parquet_parts(path)]
    for part in dataset.dataset(files, partitioning="hive", partition_base_dir=str(path)).get_fragments():
        # A table that is partitioned by a column has that column only in its folders' names.
        in_names = dataset.get_partition_keys(part.partition_expression)
        file = Path(part.path)
        for place, record in read_parquet(file, str(name / file.relative_to(path)), reading):
            yield place, record if isinstance(record, str) else in_names | record


def read_arrow(path: Path, name: str, reading: Reading) -> Records:
    with pa.OSFile(str(path)) as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_footer:
            reader = pa.ipc.open_file(file)
            yield from _records(map(reader.get_batch, range(reader.num_record_batches)), name)
        else:
            yield from _records(pa.ipc.open_stream(file), name)


def read_saved(path: Path, name: str, reading: Reading) -> Records:
    import datasets

    try:
        dataset = datasets.Dataset.load_from_disk(str(path), keep_in_memory=False)
    except (ValueError, KeyError, IndexError, TypeError) as error:
        raise NemoLiteError(f"{name}: `datasets` cannot load this folder ({error}).") from None
    yield from _records(dataset.data.to_batches(), name)


def _records(batches: Iterable[pa.RecordBatch], name: str) -> Records:
    number = 0
    for batch in batches:
        kinds = {field.name: field.type for field in batch.schema}
        if len(kinds) < batch.num_columns:
            raise NemoLiteError(f"{name}: two columns have the same name.")
        for start in range(0, len(batch), BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                number += 1
                try:
                    record: Any = {key: _plain(value, kinds[key]) for key, value in row.items()}
                except FAULTS as fault:
                    record = cause_of(fault)
                yield f"{name}, row {number}", record


def _plain(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, str):
        return parse_embedded(value, "a JSON column") if isinstance(kind, pa.JsonType) else value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | Decimal):
        return None if math.isnan(value) else float(value)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        # Arrow gives each object the keys of all objects in its column, filled with nulls.
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        item_kind = kind.value_type
        return value if pa.types.is_integer(item_kind) else [_plain(item, item_kind) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
