"""Compare two mathematical answers with math-verify, in a process of its own.

sympy can spend hours in one C function on an answer such as 9^9^9^9, and then only the kernel can stop it.
The process runs this file, which therefore imports nothing else of ours.
"""

import atexit
import json
import logging
import re
import resource
import signal
import subprocess
import sys
from functools import cache
from typing import Any

_CPU_SECONDS = 5  # The clock's time would let a busy machine change a score.
_BYTES = 4 * 2**30
_MARKED_ANSWER = re.compile(r"(?<!#)#### *(-?\$?[\d.][\d,./]*) *$", re.M)  # GSM8K's last line.
_DELIMITERS = re.compile(r"\$|\\boxed|\\[(\[]")
# A word before another word or a number, a word before a colon, or a unit. A LaTeX command is no word.
_PROSE = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,}(?:[,.]?\s+-?\w|:)|\d\s+[a-zA-Z]{3}|\n")
_BOLD = re.compile(r"(?<![\w)])\*\*([^*\n]+)\*\*")


def grade(solution: str, reply: str) -> float | None:
    """None if the solution cannot be read. A reply that exhausts the time or the memory is wrong."""
    if _worker().poll() is not None:
        _worker.cache_clear()
    worker = _worker()
    try:
        print(json.dumps([solution, reply]), file=worker.stdin, flush=True)
        line = worker.stdout.readline()
    except BaseException:  # The answer that is on its way must not be taken for the next one's.
        _end(worker)
        raise
    if not line:
        _end(worker)
    return json.loads(line) if line else 0.0


@cache
def _worker() -> Any:
    # -P keeps this folder off the import path. In its own session, the signals that stop a run miss it.
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    worker: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
    atexit.register(_end, worker)
    if not worker.stdout.readline():
        raise RuntimeError("math-verify could not be started")
    return worker


def _end(worker: Any) -> None:
    worker.kill()
    worker.wait()


def _serve() -> None:
    """It ends when its input does."""
    answers, sys.stdout = sys.stdout, sys.stderr
    for number in signal.SIGTERM, signal.SIGUSR1:  # Slurm sends them to every process of a job.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It kills the process, whatever that is doing.
    logging.disable()
    _is_right(r"\frac{1}{2}", "0.5")  # The first answer takes longer, as it builds the parser.
    if resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        print(json.dumps(_is_right(*json.loads(line))), file=answers, flush=True)


def _is_right(solution: str, reply: str) -> float | None:
    from math_verify import verify

    if not (expected := _final_answer(solution)):
        return None
    return float(verify(expected, _final_answer(reply), timeout_seconds=None))


def _final_answer(text: str) -> list[Any]:
    from math_verify import parse

    # math-verify misses an answer in bold, and one that follows a colon with no space.
    text = re.sub(r"(?<=[a-zA-Z]):(?=\S)", ": ", _BOLD.sub(r"\1", text))
    if marked := _MARKED_ANSWER.findall(text):
        text = marked[-1].replace("$", "").replace(",", "").rstrip(".")
    # math-verify reads a formula only between delimiters.
    if not (_DELIMITERS.search(text) or _PROSE.search(text := text.strip())):
        text = f"${text.rstrip('.')}$"
    return parse(text, parsing_timeout=None)


if __name__ == "__main__":
    _serve()
