"""Encode all rows of a split, a chunk at a time, in order."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

from rich.progress import track

from nemo_lite.data.rows.table import Rows
from nemo_lite.data.store import ExampleArrays
from nemo_lite.data.tokens.encoder import RowEncoder
from nemo_lite.data.tokens.report import Tally
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

CHUNK_ROWS = 256
_CHUNKS_PER_WORKER, _MOST_WORKERS = 16, 16

type Encoded = tuple[ExampleArrays, Tally]
_worker_job: Callable[[range], Encoded]


def encode_all(key: str, rows: Rows, encoder: RowEncoder, num_workers: int | None) -> Iterable[Encoded]:
    job, chunks = partial(encoder.encode, rows), rows.chunks(CHUNK_ROWS)
    default_workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, len(chunks) // _CHUNKS_PER_WORKER)
    workers = min(num_workers or default_workers, len(chunks) - 1)
    results = _forked(job, chunks, workers) if workers > 1 else map(job, chunks)
    # The bar has no refresh thread, as that could hold a lock at the moment of the fork.
    return track(
        results,
        f"Tokenizing {key}",
        len(chunks),
        auto_refresh=False,
        console=console.err,
        disable=len(chunks) <= 4,
    )


def _forked(job: Callable[[range], Encoded], chunks: list[range], workers: int) -> Iterator[Encoded]:
    """Forked workers inherit the loaded tokenizer, and never import the caller's script again."""
    yield job(chunks[0])  # The first chunk runs here, so that the tokenizer is loaded before the fork.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (job,))
    try:
        with warnings.catch_warnings():
            # The workers touch nothing that the caller's other threads may have locked.
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            results = pool.map(_run_job, chunks[1:])
        yield from results
    except BrokenProcessPool:
        raise NemoLiteError(
            "A tokenizing process was killed, perhaps for memory. Lower data.num_workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(job: Callable[[range], Encoded]) -> None:
    global _worker_job
    _worker_job = job
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent ends the pool.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would wait for work forever, and hold the cache's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_job(chunk: range) -> Encoded:
    return _worker_job(chunk)
