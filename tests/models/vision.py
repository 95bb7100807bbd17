"""Tiny vision-language models, and batches for them as their processors would make them."""

import torch
import transformers

IMAGE, VIDEO, START, END = 60, 61, 62, 63
TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def qwen(text=(), **tower):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4} | tower
    tower = {"out_hidden_size": 32, "num_position_embeddings": 16} | tower
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
    return {"text_config": TEXT | {"rope_parameters": rope} | dict(text), "vision_config": tower} | ids


QWEN2 = {"hidden_size": 64, "num_attention_heads": 4}
FAMILIES = {
    "qwen3_vl": qwen(deepstack_visual_indexes=[0, 1]),
    "qwen3_5": qwen(HYBRID),
    "gemma3": {"text_config": TEXT | SLIDING, "vision_config": TOWER | {"image_size": 24}}
    | {"mm_tokens_per_image": 9, "image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END},
    "gemma4": {
        "text_config": TEXT
        | SLIDING
        | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
        | {"global_head_dim": 16},
        "vision_config": TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 8},
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
    },
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "image_token_index": IMAGE}
    | {"vision_config": TOWER | {"model_type": "pixtral", "image_size": 24, "head_dim": 8}},
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "image_token_index": IMAGE}
    | {"vision_config": TOWER | {"model_type": "clip_vision_model", "image_size": 12}, "vision_feature_layer": -1},
    "qwen3_vl_moe": qwen(EXPERTS, deepstack_visual_indexes=[0]),
    "qwen3_5_moe": qwen(HYBRID | EXPERTS | {"shared_expert_intermediate_size": 8}),
    "qwen2_vl": qwen(QWEN2, embed_dim=16, hidden_size=64),
    "qwen2_5_vl": qwen(QWEN2, out_hidden_size=64, fullatt_block_indexes=[1], window_size=16),
}


def build(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    model = transformers.AutoModelForImageTextToText.from_config(config).float()
    for parameter in model.parameters():  # so that nothing hides behind a zero
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.train()


def batch(family, *rows, seed=0):
    """A row lists numbers of text tokens, "image", and ("video", frames). Rows are padded on the right."""
    generator, media, token_rows = torch.Generator().manual_seed(seed), {}, []

    def add(name, x):
        media.setdefault(name, []).append(x)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    def picture(kind, frames):
        """Six patches by four or by six, where the tower takes any size."""
        width = (4, 6)[sum(map(len, media.values())) // 2 % 2]
        pixels, token = ("pixel_values", IMAGE) if kind == "image" else ("pixel_values_videos", VIDEO)
        if family.startswith("qwen"):
            add(pixels, noise(frames * 6 * width, 96))
            add(f"{kind}_grid_thw", torch.tensor([[frames, 6, width]]))
            if family.startswith("qwen2"):
                return [START, *[token] * (frames * 6 * width // 4), END]
            return [START, *[token] * (6 * width // 4), END] * frames
        if family == "gemma4":
            places = torch.cartesian_prod(torch.arange(width), torch.arange(6))
            places = torch.cat([places, torch.full((36 - len(places), 2), -1)])
            add(pixels, noise(1, 36, 48))
            add(f"{kind}_position_ids", places[None])
            return [START, *[token] * (6 * width // 4), END]
        add(pixels, noise(1, 3, *[12 if family == "llava" else 24] * 2))
        if family == "mistral3":
            add("image_sizes", torch.tensor([[24, 4 * width]]))
        return [START, *[token] * (6 * width // 4 if family == "mistral3" else 9), END]

    for row in rows:
        token_rows.append([])
        for part in row:
            if isinstance(part, int):
                token_rows[-1] += torch.randint(3, IMAGE, (part,), generator=generator).tolist()
            else:
                token_rows[-1] += picture(*(("image", 1) if part == "image" else part))
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, token_rows)], batch_first=True)
    found = {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.masked_fill((ids == 0) | (ids >= IMAGE), -100),
    }
    if family not in ("llava", "mistral3"):
        found["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
    return found | {name: torch.cat(parts) for name, parts in media.items()}
