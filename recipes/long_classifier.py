"""Classify long documents with an encoder, such as answerdotai/ModernBERT-base. Only the strategy knows of sharding.

DATA is JSON Lines with a "text" and a "label". Afterwards: lit-cp export runs/classifier OUT

python recipes/long_classifier.py MODEL DATA --devices 2
"""

import argparse
from functools import partial
from typing import Any

import lightning as L
import torch
from datasets import load_dataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lit_cp


class Classifier(L.LightningModule):
    def __init__(self, name: str, classes: list[str], lr: float = 3e-5) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(
            name, id2label=dict(enumerate(classes)), dtype=torch.float32
        ).train()
        self.lr = lr

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        output = self.model(**batch)
        accuracy = (output.logits.argmax(-1) == batch["labels"]).float().mean()
        self.log_dict({"loss": output.loss, "accuracy": accuracy}, prog_bar=True)
        return output.loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


def collate(tokenizer: Any, classes: list[str], records: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Documents are cut at the model's longest input."""
    batch = tokenizer([record["text"] for record in records], padding=True, truncation=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor([classes.index(str(record["label"])) for record in records])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--devices", type=int, default=2)
    given = parser.parse_args()
    records = load_dataset("json", data_files=given.data, split="train")
    classes = sorted(map(str, records.unique("label")))
    to_batch = partial(collate, AutoTokenizer.from_pretrained(given.model), classes)
    trainer = L.Trainer(
        strategy=lit_cp.ContextParallelStrategy(activation_checkpointing="auto"),
        devices=given.devices,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        max_epochs=1,
        default_root_dir="runs/classifier",
    )
    trainer.fit(Classifier(given.model, classes), DataLoader(records, 2, shuffle=True, collate_fn=to_batch))
