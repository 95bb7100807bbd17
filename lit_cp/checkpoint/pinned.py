"""The files of one checkpoint, and never those of the one that a running job has put in its place.

A job keeps saving to the same path, so two files that are opened by name a moment apart may belong to different steps.
A path never gets an earlier checkpoint back. So if its signature is still the same after a file has been opened, that
file is the right one. On a disk an open file then stays readable, whatever the job does. At a URL each save has a
subfolder of its own, whose files never change, and are gone soon after the next save.
"""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO

from lit_cp.checkpoint import archives, manifest
from lit_cp.checkpoint.archives import INDEX, ChecksumError, Index, Piece
from lit_cp.checkpoint.manifest import META, Checkpoint, ReplacedError

_OPEN_SHARD_FILES = 64  # a job of 1,000 ranks writes as many, which is more than a process may open


class PinnedFiles:
    """A checkpoint's open files. Reading them gives that checkpoint's bytes, or raises."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._open_files: dict[str, IO[bytes]] = {}  # on a disk; the least recently used comes first
        self._index = b""
        with self.explaining_errors():
            # A folder's meta.pt is needed whole. Of one file, a rank or an export reads only a part.
            self.meta = checkpoint.meta.open(read_ahead=checkpoint.sharded)
            try:
                self._pin()
            except BaseException:
                self.close()
                raise

    def _pin(self) -> None:
        checkpoint = self._checkpoint
        if not checkpoint.sharded:
            if manifest.zip_signature(self.meta) != checkpoint.signature:
                raise ReplacedError.of(checkpoint.path)
            return
        self._index = (checkpoint.contents / INDEX).read()
        if checkpoint.path.is_local:
            for name in sorted(checkpoint.files.keys() - {META, INDEX})[:_OPEN_SHARD_FILES]:
                self._open_files[name] = (checkpoint.contents / name).open()
        self._require_unchanged()
        if checkpoint.check_on_read:
            for name, stream in ((META, self.meta), (INDEX, io.BytesIO(self._index))):
                if manifest.checksum_of(stream) != checkpoint.checksums.get(name):
                    raise ChecksumError(f"{name} does not match its checksum")

    def index(self) -> Index:
        """List the values in a folder's shards."""
        index = archives.parse_index(self._index)
        # Earlier releases kept checksums only of whole files.
        has_checksums = all(piece.checksums for entry in index.values() for piece in entry.pieces)
        if self._checkpoint.check_on_read and not has_checksums:
            self._checkpoint = replace(self._checkpoint, check_on_read=False)
            if damage := manifest.find_damage(self._checkpoint):
                raise ChecksumError(damage)
        return index

    def read(self, piece: Piece) -> IO[bytes]:
        """Return one piece of a shard file."""
        if self.meta.closed:
            raise ValueError(f"A tensor of {self._checkpoint.path} was used after the checkpoint had been closed.")
        with self.explaining_errors():
            if self._checkpoint.path.is_local and not self._checkpoint.check_on_read:
                return piece.read(self._shard_file(piece.file))
            data = (self._checkpoint.contents / piece.file).read_part(piece.start, piece.length)
            if piece.checksums is not None and self._checkpoint.check_on_read:
                before, after = piece.checksums
                if zlib.crc32(data, before) != after:
                    raise ChecksumError(f"{piece.file} does not match its checksum")
            return io.BytesIO(data)

    def _shard_file(self, name: str) -> IO[bytes]:
        stream = self._open_files.pop(name, None)
        self._open_files[name] = stream or (self._checkpoint.contents / name).open()
        if len(self._open_files) > _OPEN_SHARD_FILES:
            self._open_files.pop(next(iter(self._open_files))).close()
        if stream is None:
            self._require_unchanged()
        return self._open_files[name]

    def require_all_from_one(self) -> None:
        """Once all has been read, check the one case that opening cannot settle: a URL whose files may be rewritten."""
        if not self._checkpoint.path.is_local and self._checkpoint.folder is None:
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        if manifest.is_replaced(self._checkpoint):
            raise ReplacedError.of(self._checkpoint.path)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Raise the cause of a failure to read: a replaced checkpoint, the storage, or else the files themselves."""
        try:
            with manifest.blaming_the_right_thing(self._checkpoint):
                yield
        except ValueError as error:
            if self._checkpoint.check_on_read:  # nothing has ruled out damage
                raise ChecksumError(str(error)) from error
            raise

    def close(self) -> None:
        """Close the files. NFS cannot remove one that is open."""
        for stream in (self.meta, *self._open_files.values()):
            stream.close()
        self._open_files.clear()
