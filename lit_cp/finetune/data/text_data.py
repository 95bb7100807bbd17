"""The built-in DataModule, for pre-training, SFT and DPO on packed sequences."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Generator
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_cp.finetune.data.corpus import MIXED_LOSS_ADVICE, Corpus
from lit_cp.finetune.data.entries import Entry, entries_of, names_of, validation_entries, validation_source, weights_of
from lit_cp.finetune.data.holdout import Holdout, hold_out, is_same_source, without_records_of
from lit_cp.finetune.data.layouts import LayoutName
from lit_cp.finetune.data.losses import CUT_LONG, KINDS, accepted_losses, length_policy
from lit_cp.finetune.data.messages import Chat
from lit_cp.finetune.data.mixture import Batch, MixingSampler, Sequences, Steps, collate, sequences_per_epoch
from lit_cp.finetune.data.records import DataError
from lit_cp.finetune.data.sources import Source
from lit_cp.finetune.data.template import ChatTemplate, plain_template, read_template
from lit_cp.finetune.data.tokens import Encoder, digest
from lit_cp.finetune.data.vision import Vision
from lit_cp.finetune.pretrained import load_tokenizer, looks_local
from lit_cp.finetune.processors import load_processor, processor_info
from lit_cp.finetune.start import start_of


class TextData(LightningDataModule):
    """Packs text, prompts with completions, chats, tokens or preference pairs. Chats may hold images and video frames.

    Args:
        path: a file, folder, glob or hub id, or a list of them. An entry may be an object with a path, a weight (its
            fraction of the tokens), and its own column, layout, subset and split. By default, Python's reference text.
        seq_len: the most tokens in a sequence.
        batch_size: sequences in a batch, on each data-parallel rank.
        column: the column to train on. By default those of the first layout that a row fills.
        subset: a hub dataset's configuration.
        split: the split of a hub dataset, a saved one, or a folder whose files are named by split.
        val_path: data for validation, whose records are not trained on; or a list of such, each with a loss of its own.
            Without it, a fraction of each source is held out.
        val_fraction: that fraction. It aims at one sequence once there are eight, and at most 256 of each source.
        shuffle: take the training sequences in a new order each epoch.
        tokenizer: a hub id or folder, also of an adapter or a run. `lit-cp fit` uses the model's.
        trust_remote_code: run tokenizer code that comes with the model.
        layout: which columns to train on, where a row has those of several layouts.
        chat_template: a Jinja file, or the template itself, in place of the tokenizer's. The export keeps it.
        parse_special_tokens: read special tokens that are spelt out in texts, completions or messages as those tokens.
        val_subset: the configuration of val_path. By default the training data's, if it is the same dataset.
        val_split: the split of val_path. By default its validation or test split.
        revision: a branch, tag or commit of the hub tokenizer.
        accept: the kinds of loss to train with, which are otherwise refused: any of tools, reasoning, media, weights,
            roles, fields, stray_quotes, copies, special_tokens and overlap; and for records that are too long, one of
            cut_long, drop_long and drop_early_turns. A list, or one text with commas.
    """

    def __init__(
        self,
        path: str | list[str | dict[str, Any]] | None = None,
        seq_len: int = 4096,
        batch_size: int = 1,
        column: str | None = None,
        subset: str | None = None,
        split: str = "train",
        val_path: str | list[str | dict[str, Any]] | None = None,
        val_fraction: float = 0.02,
        shuffle: bool = True,
        tokenizer: str | None = None,
        trust_remote_code: bool = False,
        *,
        layout: LayoutName | None = None,
        chat_template: str | None = None,
        parse_special_tokens: bool = False,
        val_subset: str | None = None,
        val_split: str | None = None,
        revision: str | None = None,
        accept: str | list[str] | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= val_fraction < 1 or batch_size < 1:
            raise ValueError(
                f"val_fraction must be in [0, 1) and batch_size positive; got {val_fraction} and {batch_size}."
            )
        self._entries = entries_of(path, Entry(None, None, column, layout, subset, split))
        sources = [Source(entry.path, entry.subset, entry.split) for entry in self._entries]
        self._val_entries = validation_entries(val_path, Entry(None, None, column, layout, val_subset, val_split or ""))
        self.val_sources = [validation_source(sources, entry) for entry in self._val_entries]
        self.sources = [replace(source, validation=tuple(self.val_sources)) for source in sources]
        self.source, self.weights = self.sources[0], weights_of(self._entries)
        self.accepted = accepted_losses(accept)
        self.defers_refusals = False  # set it to put refusals of losses off until the loaders are made
        self.validates_by_source = False  # set it for a validation loader for each of `validation_names`
        self._inherited: frozenset[str] = frozenset()  # the losses that a resumed run began with
        self._is_out_of_step = False  # a resumed run's steps no longer start at multiples of its accumulation
        self.seq_len, self.batch_size, self.column, self.layout = seq_len, batch_size, column, layout
        self.val_fraction, self.shuffle, self.parse_special_tokens = val_fraction, shuffle, parse_special_tokens
        # It is kept, since it may own the tokenizer's folder.
        start = self._start = start_of(tokenizer, revision, reads_weights=False)
        name, revision = start.base, start.revision
        self.tokenizer = load_tokenizer(
            start.tokenizer or name, trust_remote_code, revision=None if start.tokenizer else revision
        )
        as_trained = self.tokenizer.chat_template if start.tokenizer else None
        self.chat_template = None if chat_template is None else read_template(chat_template)
        if self.chat_template is not None:
            self.tokenizer.chat_template = self.chat_template
        self.vision = None
        is_gone = name is not None and start.signature is not None and looks_local(name) and not Path(name).exists()
        if name is not None and not is_gone and (info := processor_info(name, revision)) is not None:
            load = partial(load_processor, name, trust_remote_code, revision)
            self.vision = Vision(info, load, self.chat_template or as_trained or info.template)
            if not info.has_causal_lm:
                self._take_processors_template()

    @cached_property
    def corpora(self) -> list[Corpus]:
        """The corpus of each training source, tokenised at first use.

        They are built outside any collective, so that a long tokenisation cannot time the other ranks out.
        """
        corpora = [self._build(source, e.column, e.layout) for source, e in zip(self.sources, self._entries)]
        if any(corpus.summary.media for corpus in corpora) and self._take_processors_template():
            return self.corpora  # built again, so that chats without images are written in that template too
        self._report(corpora)
        return corpora

    @property
    def corpus(self) -> Corpus:
        """The corpus of the first training source."""
        return self.corpora[0]

    @cached_property
    def val_corpora(self) -> list[Corpus]:
        """The corpus of each `val_path`. There are none if validation sequences are held out of the training data."""
        corpora = [self._build(source, e.column, e.layout) for source, e in zip(self.val_sources, self._val_entries)]
        has_media = any(corpus.summary.media for corpus in corpora)
        if self.source.path is None and has_media and self._take_processors_template():
            return self.val_corpora  # built again in that template: `lit-cp eval` reads the data as training would
        self._report(corpora)
        return corpora

    @property
    def validation_names(self) -> list[str]:
        """A short name for each `val_path`, or else for each source of which something is held out."""
        names = names_of(self.val_sources or self.sources)
        return [name for name, size in zip(names, self._validation.sizes) if size]

    @property
    def has_pairs(self) -> bool:
        """Whether the training data is preference pairs, which the built-in text never is."""
        return self.source.path is not None and bool(self.corpus.summary.pairs)

    @property
    def has_media(self) -> bool:
        """Whether any chat holds an image or a video."""
        if self.vision is None:
            return False
        trained = [] if self.source.path is None else self.corpora
        return any(corpus.summary.media for corpus in [*trained, *self.val_corpora])

    @cached_property
    def splits(self) -> tuple[Sequences, Sequences]:
        """The training sequences and the validation sequences."""
        every = [*self.corpora, *self.val_corpora]
        if unlike := [other for other in every if bool(other.summary.pairs) != self.has_pairs]:
            raise DataError(
                f"Of {self.source} and {unlike[0].source}, only one holds preference pairs. {MIXED_LOSS_ADVICE}"
            )
        holdout = self._holdout
        training = Sequences(self.corpora, holdout.training, held_out=holdout.groups.tolist(), column=holdout.column)
        return training, self._validation

    def describe(self) -> str:
        """Describe each source: what it gives, and what is left out of it."""
        training, validation = self.splits
        counts, lines = sequences_per_epoch(training, self.weights), []
        for corpus, count, size, weight in zip(self.corpora, counts, training.sizes, self.weights or counts):
            lines.append(f"data: {corpus.describe()}")
            if self.weights:
                lines.append(f"  weight {weight:g}: an epoch takes {count:,} sequences from its {size:,}")
        for held_out in self.val_corpora:
            lines.append(f"validation: {held_out.describe()}")
            if any(is_same_source(corpus, held_out) for corpus in self.corpora):
                lines.append("  it is also trained on, so its loss is a training loss")
        if self.val_corpora and (shared := len(self._holdout.groups)):
            lines.append(f"  {shared:,} of its records are in the training data too, and are left out of that")
        if not len(validation) and not self._holdout.is_plain_sample:
            lines.append("Nothing is held out, since the distinct records are too few. Give --data.val_path.")
        return "\n".join([*lines, f"{sum(counts):,} to train on and {len(validation):,} to validate"])

    def train_dataloader(self) -> DataLoader[Batch]:
        """Return a loader that resumes within an epoch. The ranks of one model replica get the same batches."""
        sequences = self.splits[0]
        self._require_accepted(sequences.corpora)
        order = self._data_ranks() | {"shuffle": self.shuffle, "seed": _seed()}
        counts = sequences_per_epoch(sequences, self.weights)
        sampler = MixingSampler(sequences.sizes, counts, self._steps(sequences), **order)
        return StatefulDataLoader(sequences, self.batch_size, sampler=sampler, collate_fn=self._collate)

    def val_dataloader(self) -> DataLoader[Batch] | list[DataLoader[Batch]]:
        """Return the validation loader or, with `validates_by_source`, one for each source if there are several."""
        held_out = self._validation
        self._require_accepted(held_out.corpora)
        parts = [(corpus, rows) for corpus, rows in zip(held_out.corpora, held_out.rows_of) if len(rows)]
        if not parts:
            return []
        if self.validates_by_source and len(parts) > 1:
            return [self._validation_loader([corpus], [rows]) for corpus, rows in parts]
        return self._validation_loader(held_out.corpora, held_out.rows_of)

    def _validation_loader(self, corpora: Sequence[Corpus], rows: Sequence[np.ndarray]) -> DataLoader[Batch]:
        """Each sequence counts once: masked padding evens out the data-parallel ranks."""
        ranks = self._data_ranks()
        padding = -sum(map(len, rows)) % ranks["num_replicas"]
        sequences = Sequences(corpora, rows, padding, held_out=self._validation.held_out, is_validation=True)
        sampler = DistributedSampler[int](sequences, **ranks, shuffle=False)
        # Without a generator of its own it would draw from the global one, and validating would change the dropout.
        return DataLoader(sequences, self.batch_size, sampler=sampler, collate_fn=self._collate, generator=Generator())

    def prompt_ids(self, text: str) -> list[int]:
        """Tokenise a prompt as training does: as a user's message if the data has chats, and else as plain text."""
        if not any(corpus.summary.kinds["chat"] for corpus in self.corpora):
            ids = self.encoder.ids(text)
            return ids if ids[: len(self.encoder.start)] == self.encoder.start else self.encoder.start + ids
        source = self.tokenizer.chat_template or plain_template(bool(self.encoder.start))
        source = source["default"] if isinstance(source, dict) else source
        template = ChatTemplate(source, self.tokenizer, self.parse_special_tokens)
        chat = template.adapted(Chat([{"role": "user", "content": text}], {}), Counter())
        return self.encoder.ids(template.prompt(chat))

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens with which trained turns end."""
        stops = {token for corpus in self.corpora for token in corpus.summary.stop_tokens}
        return sorted(self.tokenizer.convert_tokens_to_ids(list(stops)))

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume compares, and what an export needs: the tokenizer, the template and the stop tokens."""
        return {
            "summary": self._summary,
            "fingerprint": self._fingerprint,
            "reading": self._reading,
            "inherited_losses": sorted(self._inherited),
            "accumulated": self._accumulated,
            "stop_tokens": self.stop_tokens,
            "chat_template": self.chat_template,
            "tokenizer_files": self._tokenizer_files,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the losses that the run began with, and warn if the sequences are not those that it trained on.

        Checkpoints of every format hold the counts. Not all hold the fingerprint, and fewer the reading.
        """
        self._is_out_of_step = state_dict.get("accumulated") != self._accumulated
        saved = state_dict.get("summary", self._summary)
        counts_differ = saved.partition(";")[0] != self._summary.partition(";")[0]
        before, now = state_dict.get("fingerprint", {}), json.loads(json.dumps(self._fingerprint))
        is_same_input = bool(before) and all(before[name] == now[name] for name in before.keys() & now.keys())
        if "reading" in state_dict:
            is_same_input &= before.keys() == now.keys()
            reads_differently = state_dict["reading"] != self._reading
        else:
            is_dated = bool(now["chat_template"]) and "strftime_now" in str(self.tokenizer.chat_template)
            reads_differently = counts_differ or is_dated or not self._holdout.is_plain_sample
        if is_same_input or not before:
            # A release that stored no reading only warned of losses, and its run must be able to go on.
            self._inherited = frozenset(state_dict.get("inherited_losses", [*KINDS, CUT_LONG]))
        if is_same_input and reads_differently:
            rank_zero_warn(
                "The reading of the data has changed since the release that wrote the checkpoint, as the changelog "
                f"describes. It gave {saved}. It now gives {self._summary}, with {len(self._validation):,} sequences "
                "to validate. The run goes on, but may repeat or miss some sequences in this epoch."
            )
        elif counts_differ:
            cause = "other data" if before else "other data, or on an older release's reading of this data"
            rank_zero_warn(
                f"The checkpoint was trained on {cause} ({saved}), so its place in the epoch means nothing here. "
                "To start on new data, export it and pass the folder as --model.name."
            )

    def comparable_fingerprint(self, state_dict: dict[str, Any]) -> dict[str, object]:
        """Return a checkpoint's fingerprint as a resume should compare it: without changes that changed no sequence."""
        before = dict(state_dict["fingerprint"])
        if "reading" in state_dict:  # then both of the content's names stand for the same hash
            content = before.get("content", before.get("content_of_split"))
            before |= {"content": content, "content_of_split": content}
        if state_dict.get("reading") == self._reading:
            for name in ("column", "layout", "length_policy", "val_fraction", "chat_template", "parse_special_tokens"):
                before.pop(name, None)
        return before

    @cached_property
    def encoder(self) -> Encoder:
        """The tokenizer, with the tokens that begin and end a document."""
        return Encoder(self.tokenizer, self.parse_special_tokens)

    @property
    def _collate(self) -> Callable[[list[Batch]], Batch]:
        return partial(collate, vision=self.vision)

    def _steps(self, sequences: Sequences) -> Steps | None:
        """Describe the optimizer steps, if sorting the sequences of each could bring shared prefixes together."""
        has_prompts = any(set(+corpus.summary.kinds) - {"text", "dropped"} for corpus in sequences.corpora)
        if self.batch_size == 1 or not has_prompts or self._accumulated * self._data_ranks()["num_replicas"] == 1:
            return None
        return Steps(self.batch_size, self._accumulated, sequences.beginning)

    @property
    def _accumulated(self) -> int:
        """How many batches in a row may swap sequences: those of a step, if all steps are sure to be whole."""
        trainer = self.trainer
        if trainer is None or trainer.limit_train_batches != 1.0 or self._is_out_of_step:
            return 1
        is_scheduled = any(isinstance(callback, GradientAccumulationScheduler) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        return 1 if is_scheduled else trainer.accumulate_grad_batches

    def _take_processors_template(self) -> bool:
        """Give the tokenizer the processor's chat template, and return whether that changed it."""
        if self.vision is None or self.vision.template in (None, self.tokenizer.chat_template):
            return False
        self.tokenizer.chat_template = self.vision.template
        return True

    def _build(self, source: Source, column: str | None, layout: LayoutName | None) -> Corpus:
        policy = length_policy(self.accepted)
        return Corpus(source, self.encoder, self.seq_len, column, layout, vision=self.vision, length_policy=policy)

    def _report(self, corpora: Sequence[Corpus]) -> None:
        """Refuse the losses that are not accepted, and warn of the rest."""
        # A checkpoint may bring losses that its run began with. A Trainer loads it before it asks for the loaders.
        if self.trainer is None and not self.defers_refusals:
            self._require_accepted(corpora)
        for warning in (warning for corpus in corpora for warning in corpus.warnings()):
            rank_zero_warn(warning)

    def _require_accepted(self, corpora: Sequence[Corpus]) -> None:
        for corpus in corpora:
            corpus.require_accepted(self.accepted | self._inherited)

    @cached_property
    def _holdout(self) -> Holdout:
        corpora = self.corpora  # first, since reading them may change the chat template
        if not self.val_corpora or "overlap" in self.accepted:
            return hold_out(corpora, 0 if self.val_sources else self.val_fraction)
        holdout = without_records_of(self.val_corpora, corpora)
        for corpus, rows in zip(corpora, holdout.training):
            if not len(rows):
                named = ", ".join(map(str, self.val_sources))
                raise DataError(
                    f"Every record of {corpus.source} is also in the validation data, {named}. Give other "
                    "data as --data.val_path. To train on it all the same, set --data.accept overlap."
                )
        return holdout

    @cached_property
    def _validation(self) -> Sequences:
        """All of `val_path`, or else what is held out of each corpus."""
        if self.val_corpora:
            return Sequences(self.val_corpora, [np.arange(len(corpus.rows)) for corpus in self.val_corpora])
        holdout = self._holdout
        return Sequences(self.corpora, holdout.validation, held_out=holdout.groups.tolist(), is_validation=True)

    @property
    def _reading(self) -> str:
        """A hash of the training sequences. If it changes under one fingerprint, the cause is not the user's."""
        held_out = [rows.tolist() for rows in self._holdout.validation]
        return digest(([corpus.summary.rows_digest for corpus in self.corpora], held_out))

    @property
    def _summary(self) -> str:
        return " + ".join(str(corpus.summary) for corpus in self.corpora)

    @property
    def _fingerprint(self) -> dict[str, object]:
        """All that decides the training sequences and their order. The data may move, so its paths are not in it."""
        has_chats = any(corpus.summary.kinds["chat"] for corpus in self.corpora)
        # Checkpoints from before splits were told by name hashed other records under "content", and decoded the hub's.
        is_split = any(source.is_on_hub or source.listing.is_narrowed for source in self.sources)
        shared = self._holdout.groups
        return {
            "content_of_split" if is_split else "content": [corpus.summary.digest for corpus in self.corpora],
            **{name: [getattr(entry, name) for entry in self._entries] for name in ("weight", "column", "layout")},
            "seq_len": self.seq_len,
            "length_policy": length_policy(self.accepted),
            "batch_size": self.batch_size,
            "val_fraction": 0 if self.val_sources else self.val_fraction,
            "left_out_for_validation": digest(shared.tolist()) if self.val_sources and len(shared) else None,
            "shuffle": self.shuffle,
            "seed": _seed() if self.shuffle else None,
            "tokenizer": self.encoder.digest,
            "chat_template": digest(self.tokenizer.chat_template) if has_chats else None,
            "parse_special_tokens": self.parse_special_tokens,
            "processor": digest(self.vision.info.settings) if self.vision and self.has_media else None,
        }

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer's files, which a checkpoint carries so that an export needs nothing else."""
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            if any(corpus.summary.kinds["chat"] for corpus in self.corpora) and not self.tokenizer.chat_template:
                Path(folder, "chat_template.jinja").write_text(plain_template(bool(self.encoder.start)))
            return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}

    def _data_ranks(self) -> dict[str, Any]:
        """Return the sampler's `num_replicas` and `rank`, which count data-parallel ranks only."""
        return (self.trainer and self.trainer.distributed_sampler_kwargs) or {"num_replicas": 1, "rank": 0}


def _seed() -> int:
    """Return the seed that `seed_everything` set, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))
