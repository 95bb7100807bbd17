"""diffusers' Wan, unchanged, trained by flow matching on videos that the ranks share.

python recipes/diffusers_video.py --devices 2 --frames 16
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor
from torch.utils.data import DataLoader

import lit_cp

CHANNELS, SIDE, TEXT_TOKENS, TEXT_WIDTH = 4, 32, 16, 32  # a latent frame of 32 × 32 makes 256 tokens


class VideoModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        # A toy size. For a real one, use WanTransformer3DModel.from_pretrained(name, subfolder="transformer").train().
        sizes = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 32, "ffn_dim": 384, "freq_dim": 32}
        self.model = WanTransformer3DModel(in_channels=CHANNELS, out_channels=CHANNELS, text_dim=TEXT_WIDTH, **sizes)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        video, text = batch
        # Ranks that share a batch share torch's random stream, so they draw the same noise.
        noise, t = torch.randn_like(video), torch.rand(len(video), device=video.device)
        velocity = self.model(video.lerp(noise, t.view(-1, 1, 1, 1, 1)), 1000 * t, text).sample
        loss = F.mse_loss(velocity, noise - video)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def batches(count: int, frames: int) -> DataLoader:
    """Latents of a bright column that moves right, with a stand-in for each caption's embedding."""
    samples = []
    for start in range(count):
        column = (start + torch.arange(frames).view(-1, 1, 1)) % SIDE == torch.arange(SIDE)
        text = F.one_hot(torch.full([TEXT_TOKENS], start % SIDE), TEXT_WIDTH)
        samples.append((column.float().expand(CHANNELS, frames, SIDE, SIDE), text.float()))
    return DataLoader(samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--frames", type=int, default=4)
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
    trainer.fit(VideoModel(), batches(given.steps, given.frames))
