"""Checkpoints on disk: all or nothing when written, and found again only if complete.

A sharded checkpoint is a folder with torch's distributed-checkpoint files, Lightning's `meta.pt`, and a manifest
that is written last. It is built under another name and then renamed.
"""

import json
import os
import shutil
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException, FileSystemReader

from lit_cp.comm.agreement import failing_together

FORMAT = 1
MANIFEST, META = "lit_cp.json", "meta.pt"
PARTIAL = ".partial"  # being written or deleted
PREVIOUS = ".previous"  # complete; there only while its successor is being renamed into place


class CheckpointError(OSError):
    """A checkpoint could not be written, or is not one that can be read."""


def job_id() -> str | None:
    """Names this job across its restarts."""
    if "SLURM_JOB_ID" not in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:  # which is "none" unless it is given
        return f"{os.environ['TORCHELASTIC_RUN_ID']}, under torchrun's process {os.getppid()}"
    return os.environ.get("SLURM_JOB_ID")


@contextmanager
def replacing(path: Path, world: dist.ProcessGroup, **facts: Any) -> Iterator[Path]:
    """Yields where to write a file or folder. It becomes `path` once every rank has left the block without error."""
    first, partial = dist.get_rank() == 0, _sibling(path, PARTIAL)
    try:
        with failing_together(world, "starting a checkpoint"):
            if first:
                path.parent.mkdir(parents=True, exist_ok=True)
                if (
                    path.is_dir()
                    and any(path.iterdir())
                    and not any((path / name).exists() for name in (META, ".metadata"))
                ):
                    raise IsADirectoryError("it is a folder that holds something else")
                _delete(partial)
        with failing_together(world, "writing a checkpoint"):
            try:
                yield partial
            except (Exception, CheckpointException) as error:
                raise OSError(_cause(error, partial)) from error
        with failing_together(world, "committing a checkpoint"):
            if first:
                _commit(partial, path, facts)
    except OSError as error:
        if first:
            _delete(partial)
        raise CheckpointError(
            f"Could not write the checkpoint {path}: {error}. Earlier checkpoints are untouched; free some disk space "
            "or choose another folder, and resume."
        ) from error


def _commit(partial: Path, path: Path, facts: dict[str, Any]) -> None:
    facts = {"format": FORMAT, "saved_at": time.time(), "job": job_id(), **facts}
    if partial.is_dir():
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        if any(
            shard.relative_path not in sizes
            for shard in FileSystemReader(partial).read_metadata().storage_data.values()
        ):
            raise OSError(
                "other ranks' files are not in that folder, so it is not on a file system that all nodes share"
            )
        (partial / MANIFEST).write_text(json.dumps(facts | {"files": sizes}, indent=1))
        _flush(partial / META, partial / MANIFEST)
    else:
        with zipfile.ZipFile(partial, "a") as archive:  # torch.save writes a zip file, whose comment it never reads
            archive.comment = json.dumps(facts).encode()
    _flush(partial)
    previous = _sibling(path, PREVIOUS)
    if os.path.lexists(path) and (path.is_dir() or partial.is_dir()):  # a rename cannot replace a folder
        _delete(previous)
        path.rename(previous)
    partial.replace(path)
    _flush(path.parent)
    _delete(previous)


def remove(path: Path) -> None:
    if os.path.lexists(path):
        _delete(_sibling(path, PARTIAL))
        _delete(path.rename(_sibling(path, PARTIAL)))


def complete(path: Path) -> Path:
    """The checkpoint at `path`, or the one that a killed save had just moved aside. Raises if it cannot be loaded."""
    if not path.exists() and _sibling(path, PREVIOUS).exists():
        path = _sibling(path, PREVIOUS)
    if not path.exists():
        raise CheckpointError(f"There is no checkpoint at {path}. Give a .ckpt file or folder, or 'last'.")
    found = manifest(path)
    if found is None and (path.is_file() or (path / MANIFEST).exists() or not (path / META).exists()):
        raise CheckpointError(f"{path} is incomplete, or is not a checkpoint. Use an earlier one, or 'last'.")
    if found is not None:  # otherwise it is from Lightning's ModelParallelStrategy, which writes no manifest
        require_known_format(found.get("format", FORMAT), path)
    return path


def require_known_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise CheckpointError(f"{path} has format version {version}, and this lit-cp reads up to {FORMAT}. Upgrade it.")


def manifest(path: Path) -> dict[str, Any] | None:
    """What is known of a checkpoint without loading it; None unless it is complete."""
    try:
        if path.is_file():
            with zipfile.ZipFile(path) as archive:
                return json.loads(archive.comment) if archive.comment else {"saved_at": path.stat().st_mtime}
        found = json.loads((path / MANIFEST).read_text())
        return found if all((path / name).stat().st_size == size for name, size in found["files"].items()) else None
    except (OSError, ValueError, zipfile.BadZipFile):
        return None


def newest(folders: Iterable[Path], *, resumable: bool = False, job: str | None = None) -> Path | None:
    """The latest complete checkpoint under `folders`. With `job`, only from that job."""
    found = []
    for folder in folders:
        for root, _, files in os.walk(folder):
            paths = (
                [Path(root)] if MANIFEST in files else [Path(root, name) for name in files if name.endswith(".ckpt")]
            )
            for path in paths:
                facts = None if path.name.endswith(PARTIAL) else manifest(path)
                if facts and (facts.get("resumable", True) or not resumable) and job in (None, facts.get("job")):
                    found.append((facts["saved_at"], path))
    return max(found)[1] if found else None


def _cause(error: BaseException, partial: Path) -> str:
    """torch's writers hide the system's error, such as a full disk; writing on brings it out."""
    try:
        for file in [*partial.iterdir(), partial / "probe"] if partial.is_dir() else [partial]:
            with file.open("ab") as stream:
                stream.write(bytes(1 << 20))
    except OSError as reason:
        return reason.strerror or str(reason)
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return f"{type(error).__name__}: {error}"


def _sibling(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
