"""A file or folder, on a disk or at an fsspec URL."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fsspec import AbstractFileSystem, url_to_fs
from fsspec.implementations.local import LocalFileSystem

PathOrUrl = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    """A path or a URL, with the operations that checkpoints need. Make one with `Location.of`.

    It remembers nothing about the files, since other ranks change them. `/` joins a name, and `+` appends a suffix.
    """

    url: str
    is_local: bool

    @classmethod
    def of(cls, given: PathOrUrl) -> "Location":
        """Parse a path, which may start with `~`, or a URL. A `file:` URL becomes a path."""
        text = os.fspath(given)
        if "://" not in text and not text.startswith("file:"):
            return cls(str(Path(os.path.expanduser(text))), True)
        try:
            fs, path = url_to_fs(text)
        except (ImportError, ValueError) as error:
            raise ValueError(f"Cannot use {text}: {error}. Install its fsspec package, or give a folder.") from error
        return cls(path, True) if type(fs) is LocalFileSystem else cls(text.rstrip("/"), False)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(os.path.join(self.url, name), self.is_local)

    def __add__(self, suffix: str) -> "Location":
        return Location(self.url + suffix, self.is_local)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return os.path.basename(self.url)

    @property
    def parent(self) -> "Location":
        """The folder that holds this."""
        return Location(os.path.dirname(self.url) or ".", self.is_local)

    def is_within(self, folder: "Location") -> bool:
        """Whether this is `folder` or lies under it, once links are followed."""
        mine, theirs = (Path(x.url).resolve() if x.is_local else Path(x.url) for x in (self, folder))
        return mine.is_relative_to(theirs)

    def _resolve(self) -> tuple[AbstractFileSystem, str]:
        """Return the file system, with its cached listings dropped, and the path within it."""
        fs, path = (LocalFileSystem(), self.url) if self.is_local else url_to_fs(self.url)
        fs.invalidate_cache()
        return fs, path

    def exists(self) -> bool:
        """Whether a file or a folder is here."""
        fs, path = self._resolve()
        return fs.exists(path)

    def is_link(self) -> bool:
        """Whether this is a symbolic link, which only a disk has."""
        return self.is_local and os.path.islink(self.url)

    def is_dir(self) -> bool:
        """Whether this is a folder, or a link to one."""
        fs, path = self._resolve()
        return fs.isdir(path)

    def size(self) -> int:
        """The file's length in bytes."""
        fs, path = self._resolve()
        return fs.size(path)

    def modified(self) -> float:
        """When it was last changed, in seconds since the epoch, or 0 where the file system does not say."""
        fs, path = self._resolve()
        with suppress(OSError, NotImplementedError):
            return fs.modified(path).timestamp()
        return 0.0

    def listing(self) -> dict[str, bool]:
        """Each name in this folder, and whether it is a folder. A link is not one."""
        fs, path = self._resolve()
        if not fs.isdir(path):
            return {}
        if self.is_local:
            return {entry.name: entry.is_dir(follow_symlinks=False) for entry in os.scandir(path)}
        entries = {entry["name"].rstrip("/"): entry["type"] == "directory" for entry in fs.ls(path, detail=True)}
        return {os.path.basename(name): is_dir for name, is_dir in entries.items() if name != path.rstrip("/")}

    def open(self, mode: str = "rb") -> IO[bytes]:
        """Open the file, in a binary mode."""
        fs, path = self._resolve()
        return open(path, mode) if self.is_local else fs.open(path, mode)

    def read(self) -> bytes:
        """Return the whole file."""
        with self.open() as stream:
            return stream.read()

    def write(self, contents: bytes) -> None:
        """Replace the file's contents. This is not atomic, and does not flush."""
        with self.open("wb") as stream:
            stream.write(contents)

    def make_folder(self) -> None:
        """Make this folder and its parents, if they are missing."""
        fs, path = self._resolve()
        fs.makedirs(path, exist_ok=True)

    def move(self, target: "Location") -> None:
        """Rename this. A file replaces its target in one step; a folder moves in one step only on a disk."""
        fs, path = self._resolve()
        if self.is_local:
            os.replace(path, target.url)
        else:
            fs.mv(path, target._resolve()[1], recursive=self.is_dir())

    def delete(self) -> None:
        """Remove a file, a link, or a folder with its contents. It is no error if nothing is here."""
        fs, path = self._resolve()
        if self.is_link() or fs.isfile(path):
            if self.is_local:
                os.unlink(path)
            else:
                fs.rm_file(path)
        elif self.is_local:
            shutil.rmtree(path, ignore_errors=True)
        elif fs.exists(path):
            fs.rm(path, recursive=True)

    def flush(self) -> None:
        """Make it outlast a power cut. At a URL, closing a file has done that."""
        if self.is_local:
            descriptor = os.open(self.url, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def upload(self, file: Path) -> None:
        """Copy a local file here."""
        fs, path = self._resolve()
        fs.put_file(str(file), path)

    @contextmanager
    def written_on_disk(self) -> Iterator["Location"]:
        """Give a local file to a writer that has to seek: this one itself, or a temporary one that is then uploaded."""
        if self.is_local:
            yield self
            return
        with tempfile.TemporaryDirectory() as folder:
            yield Location.of(folder) / self.name
            self.upload(Path(folder, self.name))
