"""Signal and kill two-rank training runs at random moments, saves included, and check that every resume is exact.

Each attempt resumes from the newest checkpoint and saves at every step. Whatever the faults, each step's loss must
be the undisturbed run's, bit for bit, no attempt may hang, and the newest checkpoint may never get older. Saves run in
the background, as by default in `lit-cp fit`, so a kill may also cost the one that was under way.
"""

import argparse
import csv
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from lit_cp.checkpoint import finding
from lit_cp.checkpoint.location import Location

STEPS, PATIENCE = 40, 120  # seconds that an attempt may take to end
ARGUMENTS = [
    "--model.overrides={attention_dropout: 0.1, hidden_size: 64, intermediate_size: 64}",
    "--data.seq_len=96",
    "--data.val_fraction=0",
    f"--trainer.max_steps={STEPS}",
    "--trainer.limit_train_batches=14",
    "--trainer.accumulate_grad_batches=2",
    "--trainer.accelerator=cpu",
    "--trainer.enable_progress_bar=false",
    "--checkpoint.every_n_train_steps=1",
    "--ckpt_path=last",
]
PROCESSES = multiprocessing.get_context("forkserver")  # imports once, so that an attempt starts in a second
PROCESSES.set_forkserver_preload(
    ["lit_cp.cli.fit", "lit_cp.models.hf.verify", "transformers.models.llama.modeling_llama"]
)


def rank_main(rank: int, port: int, folder: Path, blocking: bool) -> None:
    import torch

    from lit_cp.cli.main import main

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with (folder / f"rank{rank}.log").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    sys.argv = [
        "lit-cp",
        "fit",
        *ARGUMENTS,
        f"--trainer.default_root_dir={folder}",
        f"--save_in_background={not blocking}".lower(),
    ]
    main()


def losses(folder: Path) -> list[tuple[int, str]]:
    path = folder / "metrics.csv"
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    return [(int(row["step"]), row["train_loss"]) for row in rows if None not in row.values()]


def saved_step(folder: Path) -> int:
    newest = finding.newest([Location.of(folder)])
    return -1 if newest is None or newest.step is None else newest.step


def attempt(
    folder: Path, fault: tuple[signal.Signals, list[int], str] | None, rng: random.Random, blocking: bool
) -> list[int]:
    """The ranks' exit codes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks, logged = (
        [PROCESSES.Process(target=rank_main, args=(rank, port, folder, blocking)) for rank in range(2)],
        len(losses(folder)),
    )
    for process in ranks:
        process.start()

    def wait_for(condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition() and all(process.is_alive() for process in ranks):
            assert time.monotonic() < deadline, "an attempt hangs"
            time.sleep(0.002)

    try:
        if fault is not None:
            number, victims, moment = fault
            wait_for(lambda: len(losses(folder)) > logged)
            time.sleep(rng.uniform(0, 0.4))
            if moment == "in a save":
                wait_for(lambda: any(folder.glob("checkpoints/*.partial")))
                time.sleep(rng.uniform(0, 0.03))
            for process in (ranks[rank] for rank in victims if ranks[rank].is_alive()):
                os.kill(process.pid, number)
        for process in ranks:
            process.join(PATIENCE)
            assert process.exitcode is not None, f"a rank hangs after {fault}"
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--blocking", action="store_true", help="do not save in the background")
    given = parser.parse_args()
    rng, done, runs = random.Random(given.seed), Counter(), 0
    calm = Path(tempfile.mkdtemp())
    assert attempt(calm, None, rng, given.blocking) == [0, 0], f"see the logs in {calm}"
    expected = dict(losses(calm))

    while done.total() < given.faults:
        folder, runs = Path(tempfile.mkdtemp()), runs + 1
        while (before := saved_step(folder)) < STEPS:
            number = rng.choice([*[signal.SIGKILL] * 3, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
            fault = (number, rng.choice([[0], [1], [0, 1]]), rng.choice(["at any moment", "in a save"]))
            codes = attempt(folder, fault if done.total() < given.faults else None, rng, given.blocking)
            after, found, where = saved_step(folder), losses(folder), f"after {fault}; see {folder}"
            # Step n is logged once checkpoint n is written or, in the background, begun. Then n - 1 is written.
            owed = found[-1][0] - (not given.blocking)
            assert after >= max(before, owed or -1), f"a checkpoint was lost {where}"
            assert all(expected[step] == loss for step, loss in found), f"a loss differs {where}"
            if after < STEPS:
                clean = codes == [128 + number] * 2 and after == found[-1][0] + 1
                assert all(codes) if number == signal.SIGKILL else clean, f"exit codes {codes} {where}"
                done[number.name, fault[2]] += 1
        assert dict(losses(folder)) == expected
        shutil.rmtree(folder)
    shutil.rmtree(calm)
    print(*(f"{count:3} × {name} {moment}" for (name, moment), count in sorted(done.items())), sep="\n")
    print(f"{done.total()} faults in {runs} run(s): no hang, no lost checkpoint, and every resume exact")


if __name__ == "__main__":
    main()
