"""One process a node asks the hub, and the others read the cache that it filled.

Configs and tokenizers are loaded before the ranks have met, so they take turns by a file lock, not a process group.
"""

import hashlib
import json
import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import psutil
from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock

T = TypeVar("T")


def once_a_node(name: str, request: str, load: Callable[[bool], T]) -> T:
    """`load(local_files_only)`, which goes online only in the first process of this node to make `request` of `name`.

    Each process takes an answer once, and only one that was given during its job, so none is stale.
    """
    if os.path.exists(name):
        return load(False)
    digest = hashlib.blake2b(repr((socket.gethostname(), name, request)).encode(), digest_size=16).hexdigest()
    record = Path(constants.HF_HUB_CACHE, ".locks", "lit_cp", digest)
    with ExitStack() as turn:
        with suppress(OSError):  # with a read-only cache, each process looks for itself
            record.parent.mkdir(parents=True, exist_ok=True)
            turn.enter_context(WeakFileLock(record.with_suffix(".lock")))
        if not _take_answer(record):
            result = load(False)
            with suppress(OSError):
                record.write_text(json.dumps([time.time(), [os.getpid()]]))
            return result
    with suppress(OSError):  # the cache has been cleared since
        return load(True)
    return load(False)


def _take_answer(record: Path) -> bool:
    """Whether the hub has answered during this job, and this process has not used that answer. It then has."""
    with suppress(OSError, ValueError, psutil.Error):
        answered, readers = json.loads(record.read_text())
        if answered >= _start_of_job() and os.getpid() not in readers:
            record.write_text(json.dumps([answered, [*readers, os.getpid()]]))
            return True
    return False


def _start_of_job() -> float:
    """When this job began. Lightning starts a node's other ranks from its first, which has asked by then."""
    started_by_first = os.environ.get("LOCAL_RANK", "0") != "0"
    return psutil.Process(os.getppid() if started_by_first else None).create_time()
