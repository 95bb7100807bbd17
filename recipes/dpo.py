"""Direct preference optimisation on long sequences, with no full logits.

DATA is JSON Lines with "prompt", "chosen" and "rejected" texts. Afterwards: lit-cp export runs/dpo OUT

python recipes/dpo.py MODEL DATA --devices 2
"""

import argparse
import copy
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from datasets import load_dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lit_cp


class DPO(L.LightningModule):
    def __init__(self, model: Any, beta: float = 0.1, lr: float = 1e-6) -> None:
        super().__init__()
        # Both stay in evaluation mode: dropout would make them differ before any training.
        self.model, self.reference = model.eval(), copy.deepcopy(model).eval().requires_grad_(False)
        self.beta, self.lr = beta, lr

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        def answer_log_probs(model: Any) -> Tensor:
            output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
            return lit_cp.token_log_probs(output, batch["labels"]).sum(1)

        with torch.no_grad():
            reference = answer_log_probs(self.reference)
        chosen, rejected = (answer_log_probs(self.model) - reference).chunk(2)
        return -F.logsigmoid(self.beta * (chosen - rejected)).mean()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), self.lr)


def collate(tokenizer: Any, pairs: list[dict[str, str]]) -> dict[str, Tensor]:
    """All the chosen answers, then all the rejected ones. Padding costs nothing: the strategy drops it."""
    rows, labels = [], []
    for answer, pair in ((answer, pair) for answer in ("chosen", "rejected") for pair in pairs):
        prompt = tokenizer(pair["prompt"]).input_ids
        reply = [*tokenizer(pair[answer], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        rows.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([-100] * len(prompt) + reply))
    return {
        "input_ids": pad_sequence(rows, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--devices", type=int, default=2)
    given = parser.parse_args()
    pairs = load_dataset("json", data_files=given.data, split="train")
    loader = DataLoader(pairs, shuffle=True, collate_fn=partial(collate, AutoTokenizer.from_pretrained(given.model)))
    trainer = L.Trainer(
        strategy=lit_cp.ContextParallelStrategy(activation_checkpointing=True),
        devices=given.devices,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        max_epochs=1,
        default_root_dir="runs/dpo",
    )
    trainer.fit(DPO(AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)), loader)
