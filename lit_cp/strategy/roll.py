"""Notice a rank that uses the sharded model alone, as under `if trainer.is_global_zero`.

Its collectives would wait for ranks that are waiting for it in other ones. So ranks answer a roll call before they use
the model, and before each of the strategy's collectives: two that have parted then meet in the same small message.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from lit_cp.comm.agreement import agree
from lit_cp.strategy.startup import ADVICE, ALL_RANKS, Startup
from lit_cp.transforms.mesh import Mesh

PATIENCE = 10.0  # seconds until a rank that waits in vain says so


class Roll:
    """It is called among peers, since a test for the first rank splits those, or else among all ranks."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.startup = Startup(timedelta())  # not entered, until a Trainer runs
        self.in_step = True  # whether data ranks are known to run the same number of batches

    def __deepcopy__(self, memo: dict[int, object]) -> "Roll":
        return self

    def before(self, operation: str) -> None:
        """Ahead of an operation that all ranks come to together."""
        if self.in_step:
            self.startup.meet()
        if (group := self._group()) is not None:
            agree(group, {"the operation": operation}, ADVICE)

    def before_use(self, use: str, by_peers: bool = False) -> None:
        """Ahead of a collective that the user's code asks for. If it is `by_peers`, other data ranks may skip it."""
        if (group := self._group()) is None or (by_peers and group is not self._mesh.peers):
            return
        with _naming_the_cause(use):
            if self.in_step and not by_peers:
                self.startup.meet(to_use_the_model=True)
            try:
                agree(group, {"the operation": f"{use}, which {ALL_RANKS}"}, ADVICE)
            except RuntimeError as error:
                error.add_note(f"lit_cp: the other ranks have ended, or never came. {ADVICE}")
                raise

    def _group(self) -> dist.ProcessGroup | None:
        if self._mesh.peers.size() > 1:
            return self._mesh.peers
        return self._mesh.world if self.in_step and self._mesh.world.size() > 1 else None


@contextmanager
def _naming_the_cause(use: str) -> Iterator[None]:
    """The others may be in a collective of the user's own, or only slow. Neither can be told from here."""
    text = f"lit_cp: rank {dist.get_rank()} has waited {PATIENCE:g} s for the others at {use}, which {ALL_RANKS}."
    timer = threading.Timer(PATIENCE, lambda: print(text, ADVICE, file=sys.stderr, flush=True))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
