"""Make a DataLoader give peers the same batches, in the order that one device would see."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from lit_cp.compat.lightning_compat import DataConnector, PredictionLoop
from lit_cp.distributed.rank_sync import gather_objects
from lit_cp.models.batches import fingerprint, require_same_batch
from lit_cp.parallel.mesh import Mesh
from lit_cp.strategy.signals import outlast_sigterm


class PeerDataConnector(DataConnector):
    """Lightning's data connector, changed to keep one device's order where it can.

    Lightning's own replaces every sampler, and always shuffles for training. This one leaves the sampler alone if there
    is one data rank, and otherwise shuffles only if the user's did.
    """

    def _requires_distributed_sampler(self, dataloader: DataLoader[Any]) -> bool:
        sampler_kwargs = self.trainer.distributed_sampler_kwargs or {}
        return sampler_kwargs["num_replicas"] > 1 and super()._requires_distributed_sampler(dataloader)

    def _resolve_sampler(self, dataloader: DataLoader[Any], shuffle: bool, mode: RunningStage | None = None) -> Any:
        sampler = getattr(dataloader.batch_sampler, "sampler", dataloader.sampler)
        # Given a batch_sampler, Lightning drops its inner sampler, so only a sequential one stays unshuffled.
        replaced = sampler is not dataloader.sampler and not isinstance(sampler, SequentialSampler)
        return super()._resolve_sampler(dataloader, isinstance(sampler, RandomSampler) or replaced, mode)


class PeerPredictionLoop(PredictionLoop):
    """Lightning's prediction loop, changed so that of peers, which predict alike, only the first returns results."""

    def _on_predict_epoch_end(self) -> Any:
        if not self.trainer.strategy.is_first_peer:  # type: ignore[attr-defined]
            self._predictions = [[] for _ in self._predictions]
            self.epoch_batch_indices = [[] for _ in self.epoch_batch_indices]
        return super()._on_predict_epoch_end()


def seed_workers_alike(loader: Any, mesh: Mesh) -> None:
    """Seed a loader's workers by data rank. `seed_everything(workers=True)` goes by global rank, so peers differ."""
    if int(os.environ.get("PL_SEED_WORKERS", 0)) and getattr(loader, "worker_init_fn", True) is None:
        loader.worker_init_fn = partial(pl_worker_init_function, rank=dist.get_rank(mesh.data))


def protect_workers(loader: Any) -> None:
    """Let a loader's workers outlive the signals after which the job must still finish a step and save."""
    if getattr(loader, "num_workers", 0) and getattr(loader.worker_init_fn, "func", None) is not outlast_sigterm:
        loader.worker_init_fn = partial(outlast_sigterm, loader.worker_init_fn)


def warn_if_repeated(batch: Any, mesh: Mesh) -> None:
    """Warn if all data ranks hold the same batch. Every data rank must call it."""
    seen = gather_objects(fingerprint(batch), mesh.data) if mesh.data.size() > 1 else []
    if seen and seen[0] and all(other == seen[0] for other in seen):
        rank_zero_warn(
            f"All {len(seen)} data-parallel ranks got the same first batch, so they repeat each other's work. An "
            "IterableDataset is not split for you: shard it by strategy.distributed_sampler_kwargs."
        )


class CheckedLoader:
    """A loader whose batches are compared between peers, for Fabric, which has no hook for a batch."""

    def __init__(self, loader: Any, mesh: Mesh) -> None:
        self.__dict__.update(loader.__dict__)
        self._checked = loader
        self._mesh = mesh

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_checked"), name)

    def __len__(self) -> int:
        return len(self._checked)

    def __iter__(self) -> Iterator[Any]:
        for index, batch in enumerate(self._checked):
            require_same_batch(batch, self._mesh)
            if index == 0 and isinstance(self._checked.dataset, IterableDataset):
                warn_if_repeated(batch, self._mesh)
            yield batch
