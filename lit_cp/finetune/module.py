"""The built-in LightningModule: a Hugging Face causal language model, whole or with LoRA."""

import torch
from torch import Tensor

from lit_cp.finetune.base import FineTuned
from lit_cp.transforms.outputs import IGNORED, token_log_probs

POSITION_METRIC = "val_loss_before_"  # followed by the end of a range of positions that starts at half of it
_POSITION_ENDS = [2**power for power in range(4, 32)]


class CausalLM(FineTuned):
    """Learns each labelled token from those before it."""

    weight_loss_by_tokens = True

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        self.meter.start()
        loss = self.model(**batch, use_cache=False).loss
        labels = batch["labels"]
        positions = batch.get("position_ids", torch.arange(labels.shape[1], device=labels.device)).expand_as(labels)
        self.meter.add(loss, (labels[:, 1:] != IGNORED).sum(), positions)
        return loss

    def on_validation_epoch_start(self) -> None:
        self._by_position = torch.zeros(2, len(_POSITION_ENDS), dtype=torch.float64, device=self.device)  # loss, labels

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        labels, positions = batch["labels"], batch["position_ids"]
        losses = -token_log_probs(
            self.model(input_ids=batch["input_ids"], position_ids=positions, use_cache=False), labels
        )
        ranges = torch.bucketize(positions[0], positions.new_tensor(_POSITION_ENDS), right=True)
        self._by_position.index_add_(1, ranges, torch.cat([losses.double(), (labels != IGNORED).double()]))

    def on_validation_epoch_end(self) -> None:
        losses, labels = self.trainer.strategy.reduce(self._by_position, reduce_op="sum").tolist()
        self.log("val_loss", sum(losses) / max(sum(labels), 1), prog_bar=True)
        self.log_dict(
            {f"{POSITION_METRIC}{end}": loss / n for end, loss, n in zip(_POSITION_ENDS, losses, labels) if n}
        )
        self.validated_at = self.global_step
