"""`replies.jsonl`: the replies of a `predict` job as they finish, so that a killed job can go on.

The first line says what the replies depend on. Each later one is a reply's row, sample and tokens.
"""

import datetime
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_lite.hf.generation import Reply
from nemo_lite.support import files
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class ReplyLog:
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / "replies.jsonl"

    def date(self) -> datetime.date | None:
        """The day on which the job began. None if it has not."""
        return datetime.date.fromisoformat(self._header()["date"]) if self.path.is_file() else None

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
                file.write(json.dumps({"row": row, "sample": sample, **vars(reply)}) + "\n")

    def replies(self) -> dict[tuple[int, int], Reply]:
        """By row and sample. A damaged line is passed over, so its reply is generated again."""
        found = {}
        for line in self.path.read_bytes().splitlines()[1:]:
            with suppress(ValueError, KeyError, TypeError):
                values = json.loads(line)
                found[values["row"], values["sample"]] = Reply(values["tokens"], values["is_cut"])
        return found

    def _header(self) -> dict[str, Any]:
        with self.path.open("rb") as file, suppress(ValueError):
            if "date" in (header := json.loads(line := file.readline())) and line.endswith(b"\n"):
                return header
        raise NemoLiteError(f"{self.path} is damaged, or is not from predict. Choose another output_dir.")
