"""Real gloo ranks for tests, from a pool of processes that is started once and shared."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import psutil
import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")  # CUDA cannot fork
CONTEXT.set_forkserver_preload(["tests.preload"])
_MOST_THREADS = 70  # torch's caches keep some gloo groups for ever, and a hundred of those poll a core away
_workers = []


def run(ranks, function, *args, timeout=200, **kwargs):
    """`function(*args, **kwargs)` on each of `ranks` ranks; their results, by rank."""
    if any(psutil.Process(process.pid).num_threads() > _MOST_THREADS for process, _ in _workers):
        stop()
    while len(_workers) < ranks:
        ours, theirs = CONTEXT.Pipe()
        process = CONTEXT.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        _workers.append((process, ours))
    pipes, results, deadline = [pipe for _, pipe in _workers[:ranks]], {}, time.monotonic() + timeout
    try:
        with tempfile.TemporaryDirectory() as folder:
            for rank, pipe in enumerate(pipes):
                pipe.send_bytes(pickle.dumps((rank, ranks, folder, function, args, kwargs)))
            while len(results) < ranks:
                ready = wait([pipe for pipe in pipes if pipe not in results], deadline - time.monotonic())
                assert ready, f"ranks {[r for r, pipe in enumerate(pipes) if pipe not in results]} hang"
                for pipe in ready:
                    failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert not failure, f"rank {pipes.index(pipe)} of {ranks}:\n{failure}"
    except BaseException:
        stop()
        raise
    return [results[pipe] for pipe in pipes]


def stop():
    while _workers:
        process, _ = _workers.pop()
        process.kill()
        process.join()


def _serve(pipe):
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # ranks outnumber cores, and gloo's threads spin on a lock whose holder they preempt
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    while True:
        rank, ranks, folder, function, args, kwargs = pickle.loads(pipe.recv_bytes())
        os.chdir(folder)
        os.environ.pop("PL_GLOBAL_SEED", None)
        try:
            dist.init_process_group(
                "gloo",
                init_method=f"file://{folder}/store",
                rank=rank,
                world_size=ranks,
                timeout=timedelta(seconds=120),
            )
            reply = pickle.dumps((None, function(*args, **kwargs)))
            dist.barrier()
            dist.destroy_process_group()
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        os.chdir("/")
        pipe.send_bytes(reply)
        gc.collect()  # a gloo group's thread polls until the last cycle that holds the group is gone
