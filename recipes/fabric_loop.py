"""Your own training loop, with Fabric and an unmodified Hugging Face model.

python recipes/fabric_loop.py --devices 2
"""

import argparse

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import lit_cp

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()

    fabric = L.Fabric(
        strategy=lit_cp.FabricContextParallelStrategy(),
        devices=given.devices,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
    )
    fabric.launch()
    config = LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
    counting = (torch.arange(given.steps)[:, None] + torch.arange(1024)) % 64

    for step, ids in enumerate(fabric.setup_dataloaders(DataLoader(counting))):
        loss = model(input_ids=ids, labels=ids).loss
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        fabric.print(f"step {step}: loss {loss.item():.3f}")
    fabric.save("runs/fabric/last.ckpt", {"model": model, "optimizer": optimizer})
