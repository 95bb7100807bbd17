"""Plain PyTorch models that know nothing of lit_cp, and the modules that train them."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from tests.training import LR, VOCABULARY

WIDTH, HEADS = 32, 4


class Attention(nn.Module):
    """`mask(tokens)` gives a dense mask. Rotary positions are made here, from the input's length."""

    def __init__(self, mask=None):
        super().__init__()
        self.qkv, self.out, self.mask = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), mask

    def forward(self, x):
        B, T, _ = x.size()
        q, k, v = (part.view(B, T, -1, WIDTH // HEADS).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=2))
        angles = torch.outer(torch.arange(T), 0.5 ** torch.arange(WIDTH // HEADS // 2).float())
        turns = torch.polar(torch.ones_like(angles), angles)
        pairs = (torch.view_as_complex(y.float().unflatten(-1, (-1, 2))) for y in (q, k))
        q, k = (torch.view_as_real(y * turns).flatten(3).type_as(v) for y in pairs)
        return self.out(self.attend(q, k, v).transpose(1, 2).contiguous().view(B, T, -1))

    def attend(self, q, k, v):
        mask = self.mask and self.mask(q.size(2))
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)


class OwnAttention(Attention):
    def attend(self, q, k, v):
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        return scores.masked_fill(torch.ones(scores.shape[-2:]).tril() == 0, -math.inf).softmax(-1) @ v


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


class Block(nn.Module):
    """`extra` is a function or a class of module, which the MLP's input goes through."""

    def __init__(self, attention=Attention, extra=nn.Identity):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), attention(), nn.LayerNorm(WIDTH)
        self.extra = extra() if isinstance(extra, type) else Apply(extra)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.extra(self.norm2(x)))


class GPT(nn.Module):
    """As nanoGPT is built, with a tied head."""

    def __init__(self, block=Block, **settings):
        super().__init__()
        self.parts = nn.ModuleDict({"wte": nn.Embedding(VOCABULARY, WIDTH), "wpe": nn.Embedding(300, WIDTH)})
        self.parts["h"] = nn.ModuleList(block(**settings) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.parts.wte.weight = self.head.weight

    def forward(self, ids):
        return self.head(self.norm(self.through(self.parts.wte(ids) + self.parts.wpe(torch.arange(ids.size(1))))))

    def through(self, x):
        for block in self.parts.h:
            x = block(x)
        return x


class Encoder(nn.Module):
    """Ids below 12 at the end of a row are padding."""

    def __init__(self, batch_first=True, causal=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 48, dropout=0.0, batch_first=batch_first)
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.axis, self.causal = int(batch_first), causal

    def forward(self, ids):
        x, tokens = self.embed(ids).transpose(1, self.axis), ids.size(1)
        if self.causal:
            x = self.encoder(x, nn.Transformer.generate_square_subsequent_mask(tokens))
        else:
            x = self.encoder(x, src_key_padding_mask=torch.arange(tokens) >= tokens - ids[:, :1] % 12)
        return self.head(x.transpose(1, self.axis))


def litgpt(**changes):
    import litgpt

    sizes = {"n_layer": 2, "n_embd": WIDTH, "n_head": HEADS, "n_query_groups": 2, "intermediate_size": 48}
    config = litgpt.Config.from_name("Llama-3-8B", block_size=64, padded_vocab_size=VOCABULARY, **sizes | changes)
    return litgpt.GPT(config)


class Language(L.LightningModule):
    def __init__(self, build=GPT, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.model = build(**settings)

    def loss(self, batch):
        ids = batch["input_ids"]
        return F.cross_entropy(self.model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    def training_step(self, batch):
        return self.loss(batch)

    def predict_step(self, batch):
        return self.model(batch["input_ids"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)


def wan():
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32}
    return WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=2, rope_max_seq_len=32, **sizes)


def flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    return FluxTransformer2DModel(in_channels=4, num_layers=2, num_single_layers=2, axes_dims_rope=(4, 4, 8), **sizes)


class Diffusion(Language):
    """A video of 45 patches, or an image of as many, and 7 tokens of text."""

    def loss(self, batch):
        draw = torch.Generator().manual_seed(int(batch["input_ids"].sum()))
        text, time = torch.randn(2, 7, 16, generator=draw), torch.rand(2, generator=draw)
        if hasattr(self.model, "blocks"):
            x = torch.randn(2, 4, 3, 6, 10, generator=draw)
            out = self.model(x, 1000 * time, text)
        else:
            x, places = torch.randn(2, 45, 4, generator=draw), torch.rand(52, 3, generator=draw) * 9
            out = self.model(x, text, text.mean(1), time, img_ids=places[7:], txt_ids=places[:7])
        return F.mse_loss(out.sample, x)
