"""A run's folder at start-up: one job at a time may write to it, and every rank must see it."""

import errno
import fcntl
import os
import socket
import threading
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import torch.distributed as dist

from lit_cp.checkpoint.location import Location
from lit_cp.checkpoint.writing import job_id
from lit_cp.distributed.rank_sync import failing_together, gather_objects

BEAT, SILENCE = 2.0, 20.0  # seconds between a lease's renewals, and without one until its job counts as dead
PATIENCE = 10.0  # seconds that a new file may take to show on another node


def lock_file(folder: Location, names: str | None = None) -> Location:
    """For a folder, or for the files in it whose names follow one pattern."""
    return folder / (f".lit_cp.{zlib.crc32(names.encode()):08x}.lock" if names else ".lit_cp.lock")


@contextmanager
def locked(file: Location, world: dist.ProcessGroup) -> Iterator[None]:
    """The first rank holds it for all. A killed job leaves nothing that has to be removed by hand."""
    holder = f"process {os.getpid()} on {socket.gethostname()}" + (f" (job {job_id()})" if job_id() else "")
    with ExitStack() as held:
        with failing_together(world, "locking the run's folder"):
            if world.rank() == 0:
                file.parent.make_folder()
                try:
                    held.enter_context(_system_lock(file, holder))
                except NotImplementedError:
                    held.enter_context(_lease(file, holder))
        yield


def why_not_shared(folder: Location, world: dist.ProcessGroup) -> str | None:
    """None if every rank sees a file that the first writes there."""
    probe = folder / f".lit_cp.probe-{gather_objects(uuid.uuid4().hex, world)[0]}"
    with failing_together(world, "writing to the run's folder"):
        if world.rank() == 0:
            folder.make_folder()
            probe.write(b"seen")
    deadline = time.monotonic() + PATIENCE
    with failing_together(world, "looking at the run's folder"):
        while not (seen := probe.exists()) and time.monotonic() < deadline:
            time.sleep(0.5)
            folder.listing()  # makes an NFS client forget that the file was missing
    hosts = gather_objects(None if seen else socket.gethostname(), world)
    if world.rank() == 0:
        probe.delete()
    blind = [f"rank {rank} on {host}" for rank, host in enumerate(hosts) if host is not None]
    return f"{len(blind)} rank(s), first {blind[0]}, cannot see what rank 0 writes in {folder}" if blind else None


@contextmanager
def _system_lock(file: Location, holder: str) -> Iterator[None]:
    """A POSIX lock ends with its process, and unlike flock's is not kept alive by forked loader workers."""
    if not file.is_local:
        raise NotImplementedError
    while True:
        with open(file.url, "a+b") as stream:
            try:
                fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                stream.seek(0)
                raise _in_use(file, stream.read()) from None
            except OSError as error:
                if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # mounted without locks
                    raise NotImplementedError from error
                raise
            if not os.fstat(stream.fileno()).st_nlink:  # its last holder removed it just now
                continue
            stream.truncate(0)
            os.write(stream.fileno(), holder.encode())
            try:
                yield
            finally:
                file.delete()
            return


@contextmanager
def _lease(file: Location, holder: str) -> Iterator[None]:
    """Without locks, a job shows that it lives by rewriting the file. No two machines' clocks are compared."""

    def read() -> bytes:
        with suppress(FileNotFoundError):
            return file.read()
        return b""

    def renew() -> None:
        for beat in count(1):
            if done.wait(BEAT):
                return
            with suppress(OSError):
                file.write(mine + str(beat).encode())

    before, deadline = read(), time.monotonic() + SILENCE
    if before:
        print(f"Waiting up to {SILENCE:g} s to see whether another job still uses {file.parent}", flush=True)
    while before and time.monotonic() < deadline:
        time.sleep(BEAT / 2)
        if (now := read()) and now != before:
            raise _in_use(file, now)
        if not file.exists():
            break
    mine, done = f"{holder}\n{uuid.uuid4().hex} ".encode(), threading.Event()
    file.write(mine)
    time.sleep(BEAT / 2)  # of two jobs that start together, the later write wins
    if (now := read()) != mine:
        raise _in_use(file, now)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        with suppress(OSError):
            file.delete()


def _in_use(lock: Location, contents: bytes) -> OSError:
    holder = contents.decode(errors="replace").partition("\n")[0] or "one that is just starting"
    return OSError(
        f"{lock.parent} is in use by another job that is still running: {holder}. Wait for it or stop it, or give this "
        "job another default_root_dir."
    )
