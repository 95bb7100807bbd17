"""litgpt's GPT, unchanged, on sequences that the ranks share. Only the strategy knows of lit_cp.

python recipes/litgpt_pretrain.py --devices 2 --tokens 4096
"""

import argparse

import lightning as L
import litgpt
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

import lit_cp

VOCABULARY = 256


class LanguageModel(L.LightningModule):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        # Llama 3's design at a toy size. Leave the sizes out for the real one.
        sizes = {"n_layer": 2, "n_embd": 128, "n_head": 4, "n_query_groups": 2, "intermediate_size": 384}
        config = litgpt.Config.from_name("Llama-3-8B", block_size=tokens, padded_vocab_size=VOCABULARY, **sizes)
        self.model = litgpt.GPT(config)

    def training_step(self, batch: Tensor) -> Tensor:
        logits = self.model(batch[:, :-1])  # whole ids in, whole logits out
        loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def batches(count: int, tokens: int) -> DataLoader:
    """Sequences that count upwards."""
    return DataLoader((torch.arange(count)[:, None] + torch.arange(tokens + 1)) % VOCABULARY)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=30)
    given = parser.parse_args()
    L.seed_everything(0)
    strategy = lit_cp.ContextParallelStrategy(activation_checkpointing="keep_attention")
    trainer = L.Trainer(
        strategy=strategy,
        devices=given.devices,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(given.tokens), batches(given.steps, given.tokens))
