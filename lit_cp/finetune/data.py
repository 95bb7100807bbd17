"""The built-in DataModule: packed sequences, with documents kept apart."""

import os
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_cp.finetune.corpus import Corpus
from lit_cp.finetune.examples import PLAIN_CHAT_TEMPLATE
from lit_cp.finetune.pretrained import load_tokenizer
from lit_cp.finetune.sources import Source
from lit_cp.transforms.outputs import IGNORED


class TextData(LightningDataModule):
    """Text, prompts with completions, or chats.

    Args:
        path: a file, folder, glob or hub id. By default, Python's reference text.
        seq_len: the most tokens in a sequence.
        batch_size: sequences in a batch, on each data-parallel rank.
        column: the column to train on. By default "messages", "prompt" with "completion", or "text".
        subset: a hub dataset's configuration.
        split: a hub dataset's split.
        val_path: data for validation. Without it, a share of the sequences is held out.
        val_fraction: that share. It is at least one sequence once there are eight, and at most 256.
        shuffle: take the training sequences in a new order each epoch.
        tokenizer: a hub id or folder. `lit-cp fit` uses the model's.
        trust_remote_code: run tokenizer code that comes with the model.
    """

    def __init__(
        self,
        path: str | None = None,
        seq_len: int = 4096,
        batch_size: int = 1,
        column: str | None = None,
        subset: str | None = None,
        split: str = "train",
        val_path: str | None = None,
        val_fraction: float = 0.02,
        shuffle: bool = True,
        tokenizer: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= val_fraction < 1 or batch_size < 1:
            raise ValueError(
                f"val_fraction must be in [0, 1) and batch_size positive; got {val_fraction} and {batch_size}."
            )
        self.source, self.val_source = Source(path, subset, split), Source(val_path) if val_path else None
        self.seq_len, self.batch_size, self.column = seq_len, batch_size, column
        self.val_fraction, self.shuffle = val_fraction, shuffle
        self.tokenizer = load_tokenizer(tokenizer, trust_remote_code)

    @cached_property
    def corpus(self) -> Corpus:
        """Built outside any collective, so that a long tokenisation cannot time the other ranks out."""
        return Corpus(self.source, self.tokenizer, self.seq_len, self.column)

    @cached_property
    def splits(self) -> tuple["Sequences", "Sequences"]:
        """For training and for validation."""
        rows = np.arange(len(self.corpus.rows))
        if self.val_source is not None:
            other = Corpus(self.val_source, self.tokenizer, self.seq_len, self.column)
            return Sequences(self.corpus, rows), Sequences(other, np.arange(len(other.rows)))
        count = min(max(int(len(rows) * self.val_fraction), len(rows) >= 8 and self.val_fraction > 0), 256)
        held_out = np.random.default_rng(0).choice(rows, int(count), replace=False)
        return Sequences(self.corpus, np.delete(rows, held_out)), Sequences(self.corpus, held_out)

    def train_dataloader(self) -> DataLoader[Any]:
        sequences, seed = self.splits[0], int(os.environ.get("PL_GLOBAL_SEED", 0))
        sampler: Any = DistributedSampler(sequences, **self._data_ranks(), shuffle=self.shuffle, seed=seed)
        return StatefulDataLoader(sequences, self.batch_size, sampler=sampler, collate_fn=collate)

    def val_dataloader(self) -> Any:
        held_out, ranks = self.splits[1], self._data_ranks()
        sequences = Sequences(held_out.corpus, held_out.rows, padding=-len(held_out) % ranks["num_replicas"])
        sampler: Any = DistributedSampler(sequences, **ranks, shuffle=False)
        return DataLoader(sequences, self.batch_size, sampler=sampler, collate_fn=collate) if len(sequences) else []

    def state_dict(self) -> dict[str, Any]:
        return {"summary": str(self.corpus.summary), "tokenizer_files": self._tokenizer_files}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["summary"] != str(self.corpus.summary):
            rank_zero_warn(
                f"The checkpoint was trained on other data ({state_dict['summary']}), so its place in the epoch means "
                "nothing here. To start on new data, export it and pass the folder as --model.name."
            )

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        """A checkpoint carries its tokenizer, so that an export needs nothing else."""
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            if self.corpus.summary.kinds["chat"] and not self.tokenizer.chat_template:
                Path(folder, "chat_template.jinja").write_text(PLAIN_CHAT_TEMPLATE)
            return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}

    def _data_ranks(self) -> dict[str, Any]:
        return (self.trainer and self.trainer.distributed_sampler_kwargs) or {"num_replicas": 1, "rank": 0}


class Sequences(Dataset[dict[str, Tensor]]):
    """Some of a corpus's rows. `padding` more have no labels: they even the data ranks out, and count for nothing."""

    def __init__(self, corpus: Corpus, rows: np.ndarray, padding: int = 0) -> None:
        self.corpus, self.rows, self.padding = corpus, rows, padding

    def __len__(self) -> int:
        return len(self.rows) + self.padding

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = self.corpus.rows[int(self.rows[index % len(self.rows)])]
        ids, learnt = torch.tensor(row["ids"], dtype=torch.long), torch.tensor(row["learnt"]) & (index < len(self.rows))
        positions = torch.cat([torch.arange(length) for length in row["lengths"]])
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(~learnt, IGNORED)}


def collate(sequences: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """A batch is one row, and needs no padding: restarting positions keep its documents apart."""
    return {name: torch.cat([sequence[name] for sequence in sequences])[None] for name in sequences[0]}
