"""Plain text files, as `text` rows: one for each line, for each paragraph, or for the whole file."""

from pathlib import Path

from nemo_lite.data.readers.reading import Reading, Records


def read_text(path: Path, name: str, reading: Reading) -> Records:
    lines: list[str] = []
    first, length = 1, 0
    for number, line in enumerate(reading.lines(path, name), 1):
        lines.append(line)
        reading.check_length(length := length + len(line), f"{name}, line {first}")
        ends_paragraph = reading.sample_by == "paragraph" and line == "\n" and len(lines) > 1
        if reading.sample_by == "line" or ends_paragraph:
            yield from _row(name, first, "".join(lines).removesuffix("\n").removesuffix("\n"))
            lines, first, length = [], number + 1, 0
    text, lines = "".join(lines), []
    yield from _row(name, first, text)


def _row(name: str, line: int, text: str) -> Records:
    if text and not text.isspace():
        yield f"{name}, line {line}", {"text": text}
