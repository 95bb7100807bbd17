"""Notice a rank that uses the sharded model alone, as under `if trainer.is_global_zero`.

Its collectives would wait for ranks that are waiting for it in other ones. So ranks answer a roll call before they use
the model, and wherever a collective follows the user's code: two that have parted then meet in the same small message.

Each roll call holds the host up, so there are few, and they carry whatever else ranks must tell each other: a batch's
checksum, a vote or a count. Two ranks meet only if they call the roll in the same group. Inside a step that is the
peers, since other data ranks may skip what peers do together. Between training steps it is all ranks.
"""

from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from lit_cp.distributed.rank_sync import PATIENCE, Facts
from lit_cp.models.batches import Fingerprint, agree_with_batches, fingerprint, gather_among_peers
from lit_cp.parallel.mesh import Mesh
from lit_cp.strategy.startup import ADVICE, ALL_RANKS, Startup

T = TypeVar("T")


class RankSync:
    """It is called among peers, since a test for the first rank splits those, or else among all ranks."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.startup = Startup(timedelta())  # not entered, until a Trainer runs
        self.reset()

    def reset(self) -> None:
        """Forget where an earlier run stopped."""
        self.in_step = True  # whether data ranks are known to run the same number of batches
        self.between_steps = False  # whether all ranks have met since the last step, and no other has begun
        self._batch: Fingerprint = {}  # not compared yet

    def __deepcopy__(self, memo: dict[int, object]) -> "RankSync":
        return self

    def note_batch(self, batch: Any) -> None:
        """Have peers compare this batch at the next roll call that all ranks in step answer."""
        if self._mesh.peers.size() > 1:
            self._batch |= fingerprint(batch)

    def before(self, operation: str) -> None:
        """Ahead of an operation that all ranks come to together."""
        self.among_peers(operation, None)

    def among_peers(self, operation: str, value: T) -> list[T]:
        """`before`, which also returns each peer's `value`."""
        if self.in_step:
            self.startup.meet()
        return self.of_peers(self._call(self._group(), {"the operation": operation}, ADVICE, value))

    def among_all(self, facts: Facts, advice: str, value: T, after_user_code: bool = True) -> list[T]:
        """Compare `facts` between all ranks that are in step, and return each one's `value`.

        `after_user_code` says that a rank may have gone its own way since the last roll call. It would be waiting for
        its peers in their group, so they look there first.
        """
        widest = self._widest_group()
        if after_user_code and self._group() is not widest:
            self.before("going on with training")
        elif self.in_step:
            self.startup.meet()
        return self._call(widest, facts, advice, value)

    def before_use(self, use: str, by_peers: bool = False) -> None:
        """Ahead of a collective that the user's code asks for. If it is `by_peers`, other data ranks may skip it."""
        self._use(use, by_peers, {}, None)

    def before_pass(self, use: str | None, inputs: Fingerprint, value: T) -> list[T]:
        """Compare a model's inputs between peers, and return each one's `value`.

        `use` is a use of the model that has not been announced yet, and now is in the same message.
        """
        if use is None:
            return gather_among_peers(self._mesh, inputs, value)
        return self.of_peers(self._use(use, False, inputs, value))

    def _use(self, use: str, by_peers: bool, inputs: Fingerprint, value: T) -> list[T]:
        group = self._mesh.peers if by_peers else self._group()
        if self.in_step and not by_peers:
            self.startup.meet(to_use_the_model=True)
        operation = f"{use}, which {ALL_RANKS}"
        # The others may be in a collective of the user's own, or only slow. Neither can be told from here.
        waited = f"rank {dist.get_rank()} has waited {PATIENCE.total_seconds():g} s for the others at {operation}"
        try:
            return self._call(group, {"the operation": operation}, ADVICE, value, inputs, f"lit_cp: {waited}. {ADVICE}")
        except RuntimeError as error:
            error.add_note(f"lit_cp: the other ranks have ended, or never came. {ADVICE}")
            raise

    def _call(
        self,
        group: dist.ProcessGroup,
        facts: Facts,
        advice: str,
        value: T,
        inputs: Fingerprint | None = None,
        if_late: str | None = None,
    ) -> list[T]:
        batch = inputs or {}
        if group is self._widest_group():  # so that no rank goes on, to wait for peers that have stopped
            batch, self._batch = self._batch | batch, {}
        return agree_with_batches(group, self._mesh.peers.size(), facts, advice, batch, value, if_late)

    def of_peers(self, values: list[T]) -> list[T]:
        """From the values of the peers or of all ranks, among which the peers are consecutive."""
        size = self._mesh.peers.size()
        first = 0 if len(values) == size else dist.get_rank() // size * size
        return values[first : first + size]

    def _group(self) -> dist.ProcessGroup:
        return self._widest_group() if self.between_steps or self._mesh.peers.size() == 1 else self._mesh.peers

    def _widest_group(self) -> dist.ProcessGroup:
        return self._mesh.world if self.in_step and self._mesh.data.size() > 1 else self._mesh.peers
