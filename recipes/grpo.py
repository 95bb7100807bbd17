"""GRPO updates on samples that were drawn and scored elsewhere, with no full logits.

DATA is JSON Lines with a "prompt", its "completions" and their "rewards". MODEL drew them, at --temperature.

python recipes/grpo.py MODEL DATA --devices 2
"""

import argparse
import copy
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


class GRPO(L.LightningModule):
    def __init__(self, model: Any, temperature: float = 1.0, clip: float = 0.2, beta: float = 0.04) -> None:
        super().__init__()
        # The model that drew the samples is also the reference. Dropout would make the two differ at the start.
        self.model, self.sampler = model.eval(), copy.deepcopy(model).eval().requires_grad_(False)
        self.temperature, self.clip, self.beta = temperature, clip, beta

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        inputs, labels = {name: batch[name] for name in ("input_ids", "attention_mask")}, batch["labels"]
        output, in_answer = self.model(**inputs), labels != -100
        with torch.no_grad():
            before = lit_cp.token_log_probs(self.sampler(**inputs), labels, temperature=self.temperature)
            entropy = lit_cp.token_entropy(output, temperature=self.temperature)
        change = lit_cp.token_log_probs(output, labels, temperature=self.temperature) - before

        rewards, ratio = batch["rewards"][:, None], change.exp()
        advantage = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * advantage)
        divergence = (-change).exp() + change - 1  # estimates KL(model ‖ sampler)
        loss = (((self.beta * divergence - gain) * in_answer).sum(1) / in_answer.sum(1)).mean()
        self.log_dict({"loss": loss, "entropy": entropy[in_answer].mean()}, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), 1e-6)


def collate(tokenizer: Any, group: dict[str, Any]) -> dict[str, Tensor]:
    """A row for each completion of one prompt."""
    prompt, end = tokenizer(group["prompt"]).input_ids, tokenizer.eos_token_id
    answers = [[*ids, end] for ids in tokenizer(group["completions"], add_special_tokens=False).input_ids]
    rows, pad = [torch.tensor(prompt + answer) for answer in answers], partial(pad_sequence, batch_first=True)
    return {
        "input_ids": pad(rows),
        "attention_mask": pad([torch.ones_like(row) for row in rows]),
        "labels": pad([torch.tensor([-100] * len(prompt) + answer) for answer in answers], padding_value=-100),
        "rewards": torch.tensor(group["rewards"], dtype=torch.float32),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--devices", type=int, default=2)
    given = parser.parse_args()
    groups, tokenizer = load_dataset("json", data_files=given.data)["train"], AutoTokenizer.from_pretrained(given.model)
    loader = DataLoader(groups, batch_size=None, shuffle=True, collate_fn=partial(collate, tokenizer))
    trainer = L.Trainer(
        strategy=lit_cp.ContextParallelStrategy(activation_checkpointing=True),
        devices=given.devices,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        max_epochs=1,
        default_root_dir="runs/grpo",
    )
    trainer.fit(GRPO(AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32), given.temperature), loader)
