"""The base of the built-in LightningModule: the model, the optimizer and its schedule.

The constructor checks the settings and reads only the config, so that a mistake shows before any rank is started. The
model is built in `configure_model`, once the strategy is known. jsonargparse turns the constructor's arguments into the
`model.*` flags of `lit-cp fit`, and takes their help from the class's `Args:` section.
"""

import io
import math
from collections.abc import Set
from dataclasses import fields
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Self

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_warn
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedModel

from lit_cp.checkpoint.location import PathOrUrl
from lit_cp.checkpoint.manifest import Contents
from lit_cp.compat.transformers_compat import commit_of
from lit_cp.finetune import frozen
from lit_cp.finetune.export import base_model, companions
from lit_cp.finetune.frozen import FrozenWeights
from lit_cp.finetune.lora import KEEP_EXPERTS_FROZEN, left_experts_frozen
from lit_cp.finetune.meter import StepMeter
from lit_cp.finetune.optimizers import build_optimizer
from lit_cp.finetune.pretrained import build_model, freeze_vision_encoders
from lit_cp.finetune.schedules import Schedule, is_class, named_schedule, rate_factor
from lit_cp.finetune.start import start_of
from lit_cp.finetune.trust import read_for_module
from lit_cp.strategy.trainer import ContextParallelStrategy

_ADAMW = "AdamW"


class FineTuned(LightningModule):
    """A LightningModule that builds a Hugging Face model, its optimizer and its schedule. A subclass adds the steps.

    By default it trains with AdamW: a linear warm-up, a constant rate, then a linear decay.

    Args:
        name: a hub id or a folder of a model or a LoRA adapter, or a run's folder or checkpoint. An adapter goes on
            training. By default a tiny Llama with fresh weights and a byte tokenizer.
        lr: the peak learning rate. By default 2e-5, or 2e-4 with LoRA, or 3e-3 for the tiny Llama.
        weight_decay: applied to matrices, and not to norms or biases.
        warmup_steps: steps over which the rate rises.
        decay_fraction: the fraction of the later steps over which it falls to a tenth.
        overrides: changes to the model's config, such as rope_parameters for a longer context.
        lora: arguments of peft's LoraConfig, such as {r: 16}. By default every weight is trained.
        trust_remote_code: run code that comes with the model.
        revision: a branch, tag or commit of the hub model.
        optimizer: a class of torch.optim, such as Muon, or a dotted path, such as bitsandbytes.optim.AdamW8bit.
        optimizer_args: its arguments, but for lr and weight_decay.
        schedule: one of transformers', such as cosine, or a scheduler class, such as StepLR. It moves at every step.
        schedule_args: its arguments.
        freeze_tower: do not train a vision-language model's vision encoder, or any adapter in it.
        with_tower: build the whole model, where text alone would train only its text part, as Qwen3.5's.
    """

    model: PreTrainedModel  # or peft's wrapper of one
    _groups_by_shape = False  # a resumed run must group its parameters as its checkpoint's optimizer did
    _model_files: companions.Files | None = None
    _base_record: base_model.Record | None = None
    _frozen_names: Set[str] = frozenset()  # in the model: the weights that an adapter leaves as the base holds them

    def __init__(
        self,
        name: str | None = None,
        lr: float | None = None,
        weight_decay: float = 0.01,
        warmup_steps: int = 10,
        decay_fraction: float = 0.2,
        overrides: dict[str, Any] | None = None,
        lora: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
        *,
        revision: str | None = None,
        optimizer: str = _ADAMW,
        optimizer_args: dict[str, Any] | None = None,
        schedule: str | None = None,
        schedule_args: dict[str, Any] | None = None,
        freeze_tower: bool = False,
        with_tower: bool = False,
    ) -> None:
        super().__init__()
        if name == "":
            raise ValueError("model.name is empty. Give a hub id or a folder, or leave it out for the tiny Llama.")
        self.name, self.lora, self.trust_remote_code, self.revision = name, lora, trust_remote_code, revision
        self.start = start_of(name, revision)
        has_adapter = lora is not None or self.start.adapter is not None
        if has_adapter:
            self.start.require_base()
        self.lr = lr if lr is not None else 3e-3 if name is None else 2e-4 if has_adapter else 2e-5
        self.weight_decay, self.warmup_steps, self.decay_fraction = weight_decay, warmup_steps, decay_fraction
        for setting in ("lr", "weight_decay", "warmup_steps", "decay_fraction"):
            _require_not_negative(setting, getattr(self, setting))
        if decay_fraction > 1:
            rank_zero_warn(f"model.decay_fraction={decay_fraction} is above 1, so the rate drops after the warm-up.")
        if lora is not None:
            _require_lora_keys(lora)
            self.start.adapter_config(lora)  # refuses settings that describe another adapter
        if schedule_args and schedule is None:
            raise ValueError("model.schedule_args needs model.schedule, such as cosine.")
        self.optimizer, self.optimizer_args = optimizer, optimizer_args or {}
        self.schedule, self.schedule_args = schedule, schedule_args or {}
        trial = nn.ParameterList([nn.Parameter(torch.zeros(2, 2))])  # so that a mistake shows before any rank starts
        self._optimise(trial, steps=warmup_steps + 2**20)
        self.overrides, self.freeze_tower, self.with_tower = overrides, freeze_tower, with_tower or freeze_tower
        self.config = self.start.config(overrides, trust_remote_code)
        self.meter = StepMeter(self)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: PathOrUrl | IO[bytes],
        map_location: torch.device | str | None = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: object,
    ) -> Self:
        """Build the module from a checkpoint's file or folder, as Lightning does, but take no trust from it.

        Its Python objects are built only with `weights_only=False`. Code that its hyperparameters name, such as a
        model's own, runs only if you pass `trust_remote_code=True` here.
        """
        contents = read_for_module(checkpoint_path, hparams_file, weights_only, given=kwargs)
        stored = contents.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
        if stored.get("name") and not contents.get("started_from"):
            stored["name"] = frozen.find_base(contents, stored["name"])
        if left_experts_frozen(contents, stored.get("lora")):
            stored["lora"] = {**stored["lora"], "target_parameters": []}
        # Lightning takes only a file. This one holds nothing but what the reader was allowed to build.
        with io.BytesIO() as file:
            torch.save(contents, file)
            del contents
            file.seek(0)
            return super().load_from_checkpoint(file, map_location, None, strict, False, **kwargs)

    @property
    def lit_cp_settings(self) -> dict[str, object]:
        """The settings that a resumed run compares with its checkpoint's, naming those that have changed.

        The keys are the warning's words. The strategy compares the model's name, config and adapters itself.
        """
        names = ("revision", "warmup_steps", "decay_fraction", "dpo_beta", "optimizer", "schedule", "freeze_tower")
        settings = {f"model.{name}": getattr(self, name, None) for name in names}
        # Lightning restores the optimizer's and a scheduler class's state, so changes to these do not take effect.
        restored = ["optimizer_args", *(["schedule_args", "lr", "weight_decay"] if is_class(self.schedule) else [])]
        if not is_class(self.schedule):
            settings["model.schedule_args"] = self.schedule_args
        return settings | {f"model.{x}, which is set back to the checkpoint's,": getattr(self, x) for x in restored}

    @property
    def has_trainer(self) -> bool:
        """Whether a Trainer is attached. In `load_from_checkpoint` none is."""
        try:
            return self.trainer is not None
        except RuntimeError:
            return False

    @property
    def _datamodule(self) -> LightningDataModule | None:
        """The Trainer's datamodule, if there is either."""
        return self.trainer.datamodule if self.has_trainer else None  # type: ignore[attr-defined]

    def configure_model(self) -> None:
        """Build the model, once. Under lit_cp's strategy its weights are left to be read by shards, if they can be."""
        if hasattr(self, "model"):
            return
        in_shards = self.has_trainer and isinstance(self.trainer.strategy, ContextParallelStrategy)
        if in_shards and any(isinstance(callback, WeightAveraging) for callback in self.trainer.callbacks):  # type: ignore[attr-defined]
            in_shards = False  # it copies the model to a device, before any shard could be read
        self.with_tower |= self.start.with_tower or getattr(self._datamodule, "has_media", False)
        try:
            model, from_base = build_model(
                self.start, self.config, self.lora, self.trust_remote_code, in_shards, with_tower=self.with_tower
            )
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            given = [f"model.{name}={value}" for name in ("overrides", "lora") if (value := getattr(self, name))]
            if not given:
                raise
            raise ValueError(f"Cannot build the model with {' and '.join(given)}: {error}") from error
        self.model = model.train()
        named = self.model.named_parameters(remove_duplicate=False)
        self._frozen_names = {name for name, x in named if x in from_base and not x.requires_grad}
        if self.freeze_tower:
            freeze_vision_encoders(self.model)
        base = self.start.base
        if base is not None and self.has_trainer and self.trainer.is_global_zero:  # now, so no save waits for the hub
            self._model_files = companions.of_model(base, commit_of(self.config) or self.start.revision)

    @cached_property
    def _frozen(self) -> FrozenWeights:
        """The frozen weights of the model, and of any copy of it. Read it once they are loaded, on every rank."""
        state = self.state_dict()
        copies = [name for name, _ in self.named_children() if name in ("model", "reference")]
        names = sorted(f"{part}.{name}" for part in copies for name in self._frozen_names)
        found = FrozenWeights(self.start.base or "", commit_of(self.config), {name: state[name] for name in names})
        if self.start.reference is not None:
            found.require_same(self.start.reference, state)
        return found

    def _note_loaded(self) -> None:
        """Take the frozen weights' checksums before anything can change them, under a strategy that shows them."""
        if isinstance(self.trainer.strategy, ContextParallelStrategy | SingleDeviceStrategy):
            _ = self._frozen

    def on_validation_start(self) -> None:
        self._note_loaded()

    def on_predict_start(self) -> None:
        self._note_loaded()

    def on_fit_start(self) -> None:
        """Note the layout of the base model's files, which set-up has now fetched."""
        self._note_loaded()
        if self.start.base is not None and self.trainer.is_global_zero:
            self._base_record = base_model.BaseModel(self.start.base, commit_of(self.config)).describe(self.config)

    def on_save_checkpoint(self, checkpoint: Contents) -> None:
        """Add the base model's small files and layout, which an export needs, and what rebuilds this module.

        With an adapter, the base model's weights give way to a reference to them.
        """
        if "_frozen" in vars(self):  # the checksums have been taken; otherwise every weight is saved
            self._frozen.leave_out(checkpoint)
        checkpoint["started_from"] = self.start.signature
        checkpoint[companions.KEY] = {"model": self._model_files}
        checkpoint[base_model.KEY] = {"model": self._base_record}
        needed = {name: getattr(self, name) for name in ("name", "overrides", "lora", "revision", "with_tower")}
        checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, needed)  # by load_from_checkpoint
        checkpoint["optimised_by"] = self._optimised_by
        checkpoint["groups_by_shape"] = self._groups_by_shape

    def on_load_checkpoint(self, checkpoint: Contents) -> None:
        """Put back the weights that the checkpoint leaves to its base model, and refuse one that does not fit."""
        self._require_same_start(checkpoint)
        own = self._frozen  # before the checkpoint's weights are loaded
        if (reference := checkpoint.get(frozen.KEY)) is not None:
            state = self.state_dict()
            own.require_same(reference, state)
            checkpoint["state_dict"].update({name: state[name] for name in reference["weights"] if name in state})
        if left_experts_frozen(checkpoint, self.lora) and self.model.active_peft_config.target_parameters:
            raise ValueError(
                f"The checkpoint's LoRA left the experts frozen, and this run's adapts them. To go on from it, "
                f"{KEEP_EXPERTS_FROZEN}."
            )
        if self.has_trainer and self.trainer.state.fn == "fit":
            self._groups_by_shape = checkpoint.get("groups_by_shape", True)
        saved = checkpoint.get("optimised_by", [_ADAMW, None])
        if self.has_trainer and self.trainer.state.fn == "fit" and saved != self._optimised_by:
            raise ValueError(
                f"The checkpoint holds the state of the optimizer and scheduler class {saved}, and this run has "
                f"{self._optimised_by}. Keep those, or export the checkpoint and train that in a new folder."
            )

    def _require_same_start(self, checkpoint: Contents) -> None:
        """Refuse to resume a run that started from other weights on the same base, which the strategy cannot see."""
        if not self.has_trainer or self.trainer.state.fn != "fit":
            return
        is_asked_for = getattr(self.trainer.strategy, "resume_with_changes", False)
        if self.start.signature not in (None, checkpoint.get("started_from")) and not is_asked_for:
            raise ValueError(
                f"The checkpoint's run did not start from the weights that {self.name} holds now. Resuming would train "
                "the checkpoint's, and not those. If you want that, pass --trainer.strategy.resume_with_changes true. "
                "Otherwise start a new run in another folder."
            )

    @property
    def _optimised_by(self) -> list[str | None]:
        """The optimizer's name and any scheduler class's, which decide what state a checkpoint holds."""
        return [self.optimizer.removeprefix("torch.optim."), self.schedule if is_class(self.schedule) else None]

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        """Build the optimizer, and a schedule over the run's length that moves at every step."""
        optimizer, schedule = self._optimise(self.model, self.trainer.estimated_stepping_batches)
        self.meter.watch(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _optimise(self, model: nn.Module, steps: float) -> tuple[Optimizer, LRScheduler]:
        """Build the optimizer of `model`'s parameters, and its schedule for a run of `steps` steps."""
        optimizer = build_optimizer(
            model, self.optimizer, self.optimizer_args, self.lr, self.weight_decay, self._groups_by_shape
        )
        if self.schedule is not None:
            return optimizer, named_schedule(optimizer, self.schedule, self.schedule_args, steps, self.warmup_steps)
        factor = partial(rate_factor, steps=steps, warmup=self.warmup_steps, decay_fraction=self.decay_fraction)
        return optimizer, Schedule(optimizer, factor)


def _require_not_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"model.{name} must be 0 or more, but is {value}.")


def _require_lora_keys(lora: dict[str, Any]) -> None:
    """Refuse a key that peft's LoraConfig lacks, and suggest the nearest that it has."""
    from peft import LoraConfig

    known = [field.name for field in fields(LoraConfig)]
    for key in (key for key in lora if key not in known):
        close = get_close_matches(str(key), known, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "Give arguments of peft's LoraConfig, such as r."
        raise ValueError(f"model.lora has no setting {key!r}. {advice}")
