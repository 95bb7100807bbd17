"""A small video diffusion transformer, trained by flow matching with Ulysses, and then sampled with it.

Attention is bidirectional. Two or four ranks divide neither its 75 tokens nor its 3 heads.

python recipes/video_diffusion.py --devices 2
"""

import argparse

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lit_cp

FRAMES, GRID, PATCH = 3, 5, 4  # a video is 3 frames of 5 × 5 patches, with 4 values in each
TOKENS, HEADS, WIDTH = FRAMES * GRID * GRID, 3, 48


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.modulation = nn.LayerNorm(WIDTH, elementwise_affine=False), nn.Linear(WIDTH, 2 * WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, time: Tensor, layout: lit_cp.Layout) -> Tensor:
        shift, scale = self.modulation(time).chunk(2, -1)
        q, k, v = self.qkv(self.norm(x) * (1 + scale) + shift).unflatten(-1, (3, HEADS, -1)).unbind(2)
        x = x + self.out(lit_cp.attention(q, k, v, layout).flatten(2))
        return x + self.mlp(x)


class VideoDiffusion(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.place = nn.Linear(PATCH, WIDTH), nn.Parameter(0.1 * torch.randn(1, TOKENS, WIDTH))
        self.time = nn.Sequential(nn.Linear(1, WIDTH), nn.SiLU())
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, PATCH)

    def forward(self, patches: Tensor, t: Tensor, layout: lit_cp.Layout) -> Tensor:
        """The velocity from noise towards video, for this rank's patches."""
        x, time = self.embed(patches) + layout.shard(self.place), self.time(t)
        for block in self.blocks:
            x = block(x, time, layout)
        return self.head(x)

    def loss(self, video: Tensor, group: lit_cp.ContextParallelGroup) -> Tensor:
        layout = group.layout(TOKENS, causal=False)
        # Ranks that share a batch share a random stream, so noise that is drawn whole agrees between them.
        noise, t = torch.randn_like(video), torch.rand(len(video), 1, 1, device=video.device)
        error = self(layout.shard(noise.lerp(video, t)), t, layout) - layout.shard(video - noise)
        return group.all_reduce(error.square().sum()) / video.numel()

    def sample(self, noise: Tensor, group: lit_cp.ContextParallelGroup, steps: int = 10) -> Tensor:
        layout = group.layout(TOKENS, causal=False)
        x = layout.shard(noise)
        for step in range(steps):
            x = x + self(x, noise.new_full((len(noise), 1, 1), step / steps), layout) / steps
        return layout.gather(x)

    def training_step(self, video: Tensor) -> Tensor:
        loss = self.loss(video, self.trainer.strategy.group)
        self.log("loss", loss, prog_bar=True)
        return loss

    def predict_step(self, noise: Tensor) -> Tensor:
        return self.sample(noise, self.trainer.strategy.group)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)


def batches(count: int) -> DataLoader:
    """Videos of a bright column that moves right by one patch a frame."""
    start, frame, column = (
        torch.arange(4 * count).view(-1, 1, 1, 1),
        torch.arange(FRAMES).view(-1, 1, 1),
        torch.arange(GRID),
    )
    videos = ((start + frame) % GRID == column).expand(-1, -1, GRID, -1).float()
    return DataLoader(videos.reshape(-1, TOKENS, 1).expand(-1, -1, PATCH), batch_size=4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    given = parser.parse_args()
    L.seed_everything(0)
    trainer = L.Trainer(
        strategy="lit_cp_ulysses",
        devices=given.devices,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    model = VideoDiffusion()
    trainer.fit(model, batches(given.steps))
    for videos in trainer.predict(model, DataLoader(torch.randn(2, TOKENS, PATCH), batch_size=2)):
        print("sampled", tuple(videos.unflatten(1, (FRAMES, GRID, GRID)).shape), f"with mean {videos.mean():.2f}")
