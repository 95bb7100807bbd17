"""Your own causal transformer, in plain PyTorch, with tensor parallelism and ring attention.

python recipes/causal_block.py --devices 4 --tensor 2
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lit_cp

VOCABULARY, WIDTH, HEAD_DIM, TOKENS = 64, 64, 16, 512


class Block(nn.Module):
    tp_plan = {"qkv": (WIDTH, WIDTH, WIDTH), "out": "rowwise", "up": "colwise", "down": "rowwise"}

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2, self.up, self.down = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, layout: lit_cp.Layout) -> Tensor:
        # The number of heads is left to the shapes: a tensor-parallel rank has only some of them.
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        x = x + self.out(lit_cp.attention(q, k, v, layout).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, VOCABULARY)

    def loss(self, batch: Tensor, group: lit_cp.ContextParallelGroup) -> Tensor:
        layout = group.layout(TOKENS)
        inputs, targets = layout.shard(batch[:, :-1]), layout.shard(batch[:, 1:])  # shift first, then shard
        x = self.embed(inputs) + self.place(layout.positions.to(batch.device))
        for block in self.blocks:
            x = block(x, layout)
        mine = F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten(), reduction="sum")
        return group.all_reduce(mine) / (len(batch) * TOKENS)

    def training_step(self, batch: Tensor) -> Tensor:
        loss = self.loss(batch, self.trainer.strategy.group)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def batches(count: int) -> DataLoader:
    """Sequences that count upwards."""
    return DataLoader((torch.arange(2 * count)[:, None] + torch.arange(TOKENS + 1)) % VOCABULARY, batch_size=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--tensor", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30)
    given = parser.parse_args()
    strategy = lit_cp.ContextParallelStrategy(tensor_parallel_size=given.tensor, ulysses_size=1)
    trainer = L.Trainer(
        strategy=strategy,
        devices=given.devices,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Transformer(), batches(given.steps))
