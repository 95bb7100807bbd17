"""Read records from files, folders and the hub, one at a time, each with the place that it came from."""

import csv
import glob
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import datasets

CHUNK = 1 << 16  # characters of a text file that are read at a time


class DataError(ValueError):
    """The data cannot be used. The message names the file, and the fix."""


class Record(NamedTuple):
    place: str
    fields: dict[str, Any]


class TextPart(NamedTuple):
    """A text file is one document, which may be too large to hold at once."""

    text: str
    is_last: bool


@dataclass(frozen=True)
class Source:
    """`path` is a file, a folder, a glob, a hub id, or None for Python's reference text."""

    path: str | None
    subset: str | None = None
    split: str = "train"

    def __str__(self) -> str:
        return self.path or "Python's reference text (pydoc_data.topics)"

    def files(self) -> tuple[list[Path], list[Path]]:
        """Those that are read, in order, and those of a folder that are passed over. Both are empty for the hub."""
        if self.path is None:
            return [], []
        path = Path(self.path).expanduser()
        if path.is_dir():
            visible = (
                p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts)
            )
            found = sorted(p for p in visible if p.is_file())
            read = [p for p in found if _suffix(p) in READERS]
            if not read:
                raise DataError(f"The folder {path} has no file that ends in {', '.join(READERS)}.")
            return read, [p for p in found if _suffix(p) not in READERS]
        matches = [path] if path.exists() else sorted(Path(p) for p in glob.glob(str(path), recursive=True))
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.path) and _suffix(path) not in READERS
        if not matches and (not is_hub_id or path.parent.is_dir()):
            raise DataError(f"{self.path} does not exist. Give a file, a folder, a glob, or a hub id such as org/name.")
        return [p for p in matches if p.is_file()], []

    def version(self) -> object:
        """Changes when the contents do. A hub dataset is taken not to change."""
        if self.path is None:
            return list(self)
        return [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in self.files()[0]] or repr(self)

    def __iter__(self) -> Iterator[Record | TextPart]:
        if self.path is None:
            from pydoc_data.topics import topics

            yield from (Record(str(self), {"text": text}) for text in dict.fromkeys(topics.values()))
        elif files := self.files()[0]:
            for path in files:
                yield from _read(path)
        else:
            yield from self._from_hub()

    def _from_hub(self) -> Iterator[Record]:
        try:
            rows = datasets.load_dataset(self.path, self.subset, split=self.split, streaming=True)
        except Exception as error:
            raise DataError(f"{self.path} is no file or folder, and the hub did not give it either: {error}") from error
        yield from (Record(f"{self.path}, row {number}", row) for number, row in enumerate(rows, 1))


def _read(path: Path) -> Iterator[Record | TextPart]:
    empty = True
    try:
        for item in READERS.get(_suffix(path), _text)(path):
            empty = False
            yield item
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except DataError:
        raise
    except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
        raise DataError(f"{path} is broken, or is not what its name says: {error}") from error
    if empty:
        raise DataError(f"{path} is empty. Fill it, or leave it out.")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open(path: Path) -> IO[str]:
    """Drops a byte-order mark, and reads every kind of line ending as a newline."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def _text(path: Path) -> Iterator[TextPart]:
    """Without blank lines at either end. Parts end at the end of a word, where tokenizers split anyway."""
    held, started = "", False
    with _open(path) as stream:
        while chunk := stream.read(CHUNK):
            if "\0" in chunk:
                raise DataError(f"{path} is not UTF-8 text (it has NUL bytes). Save it as UTF-8.")
            held = held + chunk if started else re.sub(r"\A\s*\n", "", held + chunk)
            if len(body := held.rstrip()) > 2 * CHUNK:
                word_end = re.search(r"(?s).*\w(?=\s)", body[:CHUNK])
                cut = word_end.end() if word_end else CHUNK
                yield TextPart(held[:cut], is_last=False)
                held, started = held[cut:], True
    if held.strip():
        yield TextPart(held.rstrip(), is_last=True)


def _json_lines(path: Path) -> Iterator[Record]:
    with _open(path) as stream:
        for number, line in enumerate(stream, 1):
            if line.strip():
                try:
                    yield _record(f"{path}, line {number}", json.loads(line))
                except json.JSONDecodeError as error:
                    raise DataError(
                        f"{path}, line {number}, is not one JSON object: {error.msg}. Mend that line."
                    ) from error


def _json(path: Path) -> Iterator[Record]:
    """A list of objects, or one object. JSON Lines is often saved under this name too."""
    with _open(path) as stream:
        text = stream.read()
    try:
        value = json.loads(text) if text.strip() else []
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        yield from _json_lines(path)
        return
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield _record(f"{path}, record {number}", item)


def _table(path: Path) -> Iterator[Record]:
    """Every cell stays text: a dataframe reader would turn "007" into 7 and "NA" into nothing."""
    csv.field_size_limit(2**31 - 1)
    with _open(path) as stream:
        reader = csv.reader(stream, delimiter="\t" if _suffix(path) == ".tsv" else ",", strict=True)
        rows = (row for row in reader if any(map(str.strip, row)))
        header = next(rows, [])
        for row in rows:
            place = f"{path}, line {reader.line_num}"
            if len(row) != len(header):
                raise DataError(
                    f"{place}, has {len(row)} cell(s), but the header {header} has {len(header)}. Put the header "
                    "first, separate cells with commas (tabs in a .tsv), and quote text that holds one."
                )
            yield Record(place, dict(zip(header, row)))


def _parquet(path: Path) -> Iterator[Record]:
    rows = datasets.IterableDataset.from_parquet(glob.escape(str(path.resolve())), batch_size=64)
    yield from (Record(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise DataError(f'{place}, is a {type(value).__name__}, not an object such as {{"text": "..."}}.')
    return Record(place, value)


READERS: dict[str, Callable[[Path], Iterator[Record | TextPart]]] = {
    ".txt": _text,
    ".text": _text,
    ".md": _text,
    ".rst": _text,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
