"""Distillation on long sequences: a student learns a teacher's whole distribution, with no full logits of either.

The two share a tokenizer, and DATA is JSON Lines with a "text". Afterwards: lit-cp export runs/distil OUT

python recipes/distil.py STUDENT TEACHER DATA --devices 2
"""

import argparse
from functools import partial
from typing import Any

import lightning as L
import torch
from datasets import load_dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lit_cp


class Distillation(L.LightningModule):
    def __init__(self, student: Any, teacher: Any, temperature: float = 2.0, lr: float = 2e-5) -> None:
        super().__init__()
        self.student, self.teacher = student.train(), teacher.eval().requires_grad_(False)
        self.temperature, self.lr = temperature, lr

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        with torch.no_grad():
            taught = self.teacher(**batch)
        divergence = lit_cp.token_kl(self.student(**batch), taught, temperature=self.temperature)
        is_predicted = batch["attention_mask"][:, 1:].bool()  # nothing predicts a row's first token
        loss = divergence[:, 1:][is_predicted].mean() * self.temperature**2
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.student.parameters(), self.lr)


def collate(tokenizer: Any, records: list[dict[str, str]]) -> dict[str, Tensor]:
    rows = [torch.tensor([*tokenizer(record["text"]).input_ids, tokenizer.eos_token_id]) for record in records]
    return {
        "input_ids": pad_sequence(rows, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("student", "teacher", "data"):
        parser.add_argument(name)
    parser.add_argument("--devices", type=int, default=2)
    given = parser.parse_args()
    texts = load_dataset("json", data_files=given.data, split="train")
    loader = DataLoader(texts, shuffle=True, collate_fn=partial(collate, AutoTokenizer.from_pretrained(given.student)))
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    trainer = L.Trainer(
        strategy=lit_cp.ContextParallelStrategy(activation_checkpointing=True),
        devices=given.devices,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        max_epochs=1,
        default_root_dir="runs/distil",
    )
    trainer.fit(Distillation(load(given.student), load(given.teacher)), loader)
