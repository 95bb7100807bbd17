"""Lock a run's folder for one job, and check at start-up that every rank sees it.

Two jobs in one folder would replace and remove each other's checkpoints. Rank 0 takes a POSIX lock where the file
system has them, and otherwise a lease: a file that it keeps rewriting. Either ends by itself when its job is killed.
"""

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
    """Name the lock of a folder, or of the files in it whose names follow the pattern `names`."""
    return folder / (f".lit_cp.{zlib.crc32(names.encode()):08x}.lock" if names else ".lit_cp.lock")


@contextmanager
def locked(file: Location, world: dist.ProcessGroup) -> Iterator[None]:
    """Hold a lock while the block runs, or raise on every rank if another job has it. Rank 0 holds it for all."""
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
    """Say which ranks cannot see a file that rank 0 writes in `folder`, or None if all can. All ranks call it."""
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
    """Hold a POSIX lock, or raise NotImplementedError where there are none.

    It ends with its process and, unlike flock's, is not kept alive by forked loader workers.
    """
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
    """Hold a lease, by rewriting the file every `BEAT` seconds.

    A file that stays the same for `SILENCE` seconds is a dead job's. No two machines' clocks are compared.
    """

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

    before = read()
    deadline = time.monotonic() + SILENCE
    if before:
        print(f"Waiting up to {SILENCE:g} s to see whether another job still uses {file.parent}", flush=True)
    while before and time.monotonic() < deadline:
        time.sleep(BEAT / 2)
        if (now := read()) and now != before:
            raise _in_use(file, now)
        if not file.exists():
            break
    mine = f"{holder}\n{uuid.uuid4().hex} ".encode()
    done = threading.Event()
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
