"""`replies.jsonl`: the replies of a `predict` job as they finish, so that a killed job can go on.

The first line says what the replies depend on. Each later one is a reply's row, sample and tokens, with
a checksum of them.
"""

import datetime
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_lite.generation.requests import Reply
from nemo_lite.support import files
from nemo_lite.support.cache import hash_of
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class ReplyLog:
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / "replies.jsonl"

    def date(self) -> datetime.date | None:
        """The day on which the job began. None if it has not."""
        return self._header()["date"] if self.path.is_file() else None

    def begin(self, date: datetime.date, invariants: dict[str, Any]) -> None:
        if not self.path.is_file():
            files.write_text(self.path, json.dumps({"date": date.isoformat(), **invariants}) + "\n")
        before = self._header()
        if changed := [key for key, value in invariants.items() if before.get(key) != value]:
            raise NemoLiteError(
                f"The replies in {self.folder} were generated with another {' and '.join(changed)}. "
                "Restore the old values, or choose another output_dir."
            )
        # A kill may have cut the last line short, and the next reply must start on a line of its own.
        os.truncate(self.path, self.path.read_bytes().rindex(b"\n") + 1)

    def append(self, replies: dict[tuple[int, int], Reply]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            for (row, sample), reply in replies.items():
                values: dict[str, Any] = {"row": row, "sample": sample}
                values |= {"tokens": reply.tokens, "is_cut": reply.is_cut}
                values |= {"end": reply.end} if reply.end else {}
                file.write(json.dumps(values | {"checksum": hash_of(values)}) + "\n")

    def replies(self) -> dict[tuple[int, int], Reply]:
        """The keys are rows and samples. A damaged line is passed over, so its reply is generated again."""
        found = {}
        for line in self.path.read_bytes().splitlines()[1:]:
            with suppress(ValueError, KeyError, TypeError):
                values = dict(json.loads(line))
                if values.pop("checksum") == hash_of(values):
                    reply = Reply(values["tokens"], values["is_cut"], end=values.get("end"))
                    found[values["row"], values["sample"]] = reply
        return found

    def _header(self) -> dict[str, Any]:
        with self.path.open("rb") as file, suppress(ValueError, KeyError, TypeError):
            header = json.loads(line := file.readline())
            if line.endswith(b"\n"):
                return header | {"date": datetime.date.fromisoformat(header["date"])}
        raise NemoLiteError(f"{self.path} is damaged, or is not from predict. Choose another output_dir.")
