"""Find the files or the hub split that a path stands for, and say what is left out."""

import glob
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets

from lit_cp.finetune.data.readers import READERS, TEXT_SUFFIXES, ReadContext, read, suffix, table_records
from lit_cp.finetune.data.records import DataError, Fields, Record, TextPart

_CARDS = {"readme", "license", "licence", "changelog", "notice"}
_METADATA = re.compile(r"dataset_infos?\.json|cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow")  # what `datasets` leaves


@dataclass
class Listing:
    """The files of a source: those that are read, in order, and those that are not."""

    read: list[Path] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)  # each with the reason


@dataclass(frozen=True)
class Source:
    """Where records come from. `path` is a file, a folder, a glob, a hub id, or None for Python's reference text.

    Of several splits, the first that the dataset has is read.
    """

    path: str | None
    subset: str | None = None
    split: str | tuple[str, ...] = "train"

    def __post_init__(self) -> None:
        if self.path is not None and not self.path.strip():
            raise DataError("The data's path is empty. Give a file, a folder, a glob or a hub id.")

    def __str__(self) -> str:
        return self.path or "Python's reference text (pydoc_data.topics)"

    @cached_property
    def listing(self) -> Listing:
        """The source's files. It is empty for a hub dataset and for the built-in text."""
        if self.path is None:
            return Listing()
        path = Path(self.path).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.path) and suffix(path) not in READERS
            if is_hub_id and not path.parent.is_dir():
                return Listing()
            raise DataError(f"{self.path} does not exist. Give a file, a folder, a glob, or a hub id such as org/name.")
        if named := [match for match in matches if match.is_file()]:
            reached = {*named, *(folder for match in named for folder in match.parents)}
            files = Listing(named, {match: "matched, but not a file" for match in matches if match not in reached})
        else:
            files = self._walk(matches)
        _leave_out_descriptions(files)
        if not files.read:
            raise DataError(f"The folder {path} has no file of data that ends in {', '.join(READERS)}.")
        return files

    def version(self) -> object:
        """Return the source's part of the cache key: its files' paths, sizes and times.

        A hub dataset is taken not to change, so its id, subset and split stand for it.
        """
        if self.path is None:
            return _reference_texts()
        return [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in self.listing.read] or repr(self)

    def items(self, reading: ReadContext) -> Iterator[Record | TextPart]:
        """Yield the source's records, and the parts of its text files, in order."""
        if self.path is None:
            yield from (Record(str(self), {"text": text}) for text in _reference_texts())
        elif self.listing.read:
            for path in self.listing.read:
                yield from read(path, reading)
        else:
            split, rows = self._hub
            yield from table_records(f"{self.path}, split {split}", rows)

    def hub_part(self) -> str:
        """Describe the subset and the split that are read from the hub. For other sources, return ""."""
        if self.path is None or self.listing.read:
            return ""
        return (f"subset {self.subset}, " if self.subset else "") + f"split {self._hub[0]}"

    @property
    def _splits(self) -> tuple[str, ...]:
        return (self.split,) if isinstance(self.split, str) else self.split

    @cached_property
    def _hub(self) -> tuple[str, Iterable[Fields]]:
        """The first of the splits that the hub dataset has, and a stream of its rows."""
        for split in self._splits:
            try:
                rows = datasets.load_dataset(self.path, self.subset, split=split, streaming=True)
            except Exception as error:
                if split != self._splits[-1] and isinstance(error, ValueError | KeyError):  # it has no such split
                    continue
                raise DataError(
                    f"{self.path} is no file or folder, and the hub did not give it either: {error}. Check the id, "
                    "and the subset and split (for validation, --data.val_subset and --data.val_split)."
                ) from error
            return split, rows
        raise AssertionError("a source has at least one split")

    def _walk(self, folders: list[Path]) -> Listing:
        """List the files under `folders`.

        Links are followed last, so that a folder which is reached twice is read once, under its own name.
        """
        files, seen, waiting = Listing(), set(), deque(folders)
        while waiting:
            path = waiting.popleft()
            if not path.is_dir():
                if path.is_file() and suffix(path) in READERS:
                    files.read.append(path)
                else:
                    files.left_out[path] = "not a format that is read" if path.exists() else "a broken link"
            elif path.resolve() in seen:
                files.left_out[path] = "a link to a folder that is read already"
            else:
                seen.add(path.resolve())
                for entry, reason in self._entries(path).items():
                    if reason:
                        files.left_out[entry] = reason
                    elif entry.is_symlink():
                        waiting.append(entry)
                    else:
                        waiting.appendleft(entry)
        files.read.sort()
        return files

    def _entries(self, folder: Path) -> dict[Path, str]:
        """Map each entry of `folder` to the reason to leave it out, or to "".

        In a folder that `save_to_disk` wrote, only what its own lists name is read.
        """
        entries = sorted(folder.iterdir())
        if (folder / "dataset_dict.json").is_file():
            splits = _listed(folder / "dataset_dict.json", "splits")
            kept, reason = [split for split in self._splits if split in splits][:1], "another split"
            if not kept:
                raise DataError(
                    f"{folder} has the splits {splits}, and not {' or '.join(self._splits)}. Name one with "
                    "--data.split, or for validation with --data.val_split."
                )
        elif (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            kept, reason = [part["filename"] for part in _listed(folder / "state.json", "_data_files")], "not its data"
            if missing := [name for name in kept if not (folder / name).exists()]:
                raise DataError(f"{folder} lacks {missing[0]}, which its state.json lists. Copy or save it again.")
        else:
            return {entry: "hidden" if entry.name.startswith(".") else "" for entry in entries}
        reasons = {entry: "metadata" if entry.suffix == ".json" else reason for entry in entries}
        return reasons | {entry: "" for entry in entries if entry.name in kept}


def _listed(path: Path, key: str) -> list[Any]:
    """Read the list under `key` from a JSON file that `save_to_disk` wrote."""
    try:
        return json.loads(path.read_bytes())[key]
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is not as save_to_disk wrote it ({error!r}). Save the dataset again.") from error


def _leave_out_descriptions(files: Listing) -> None:
    """Move dataset cards, licences and metadata from the files that are read to those that are left out.

    Among texts a README is one more text, unless it opens with a dataset card's front matter.
    """
    if len(files.read) < 2:
        return
    has_records = any(suffix(path) in READERS.keys() - TEXT_SUFFIXES for path in files.read)
    for path in files.read:
        if _METADATA.fullmatch(path.name):
            files.left_out[path] = "metadata"
        elif path.stem.lower() in _CARDS and suffix(path) in ("", *TEXT_SUFFIXES):
            with path.open("rb") as stream:
                if has_records or re.match(rb"(?s)---\s.*\b(configs|dataset_info|task_categories):", stream.read(4096)):
                    files.left_out[path] = "the dataset's card"
    files.read = [path for path in files.read if path not in files.left_out]


def _reference_texts() -> list[str]:
    """Return the default corpus: the topics of Python's `help`, which need no download."""
    from pydoc_data.topics import topics

    return list(dict.fromkeys(topics.values()))
