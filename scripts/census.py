"""Build every causal-LM family in transformers at a tiny size, and see what lit_cp makes of it.

A family that the model check accepts is then run on real ranks, with context 2 and, if it has a plan, tensor 2 as
well, and its loss and gradients are compared with one process's. Prints the table in docs/models.md.

    python scripts/census.py [FAMILY ...]
"""

import argparse
import copy
import re
import sys
import warnings
from collections import defaultdict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import transformers
from common import spawn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lit_cp.models.hf.check import brief, find_fault
from lit_cp.models.parallelize import parallelize
from lit_cp.transforms.mesh import Mesh, build_mesh
from lit_cp.transforms.options import Options

TINY = {
    96: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim lru_width attention_hidden_size",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size moe_intermediate_size dff "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size d_ff "
    "dense_intermediate_size moe_shared_expert_intermediate_size prefix_dense_intermediate_size",
    16: "head_dim kv_lora_rank q_lora_rank v_head_dim kv_channels global_head_dim hidden_size_per_layer_input "
    "swa_head_dim qk_head_dim mamba_d_head mamba_head_dim mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window mamba_n_heads mamba_num_heads mamba_d_state",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads encoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts swa_num_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts swa_num_key_value_heads zero_expert_num",
    1: "n_group n_shared_experts topk_group first_k_dense_replace n_groups",
    0: "num_kv_shared_layers pad_token_id",
}
SIZES = {name: size for size, names in TINY.items() for name in names.split()}


def tiny_config(default: Any) -> Any:
    """The family's default config, with its sizes cut down."""
    values = {name: value for name, value in vars(default).items() if not name.startswith("_")}
    layers = values.get("num_hidden_layers")
    changes: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = tiny_config(value)
        elif name in SIZES and (
            type(value) is int or (value is None and re.search("expert|key_value|^head_dim", name))
        ):
            changes[name] = SIZES[name]
        elif isinstance(value, list | tuple) and len(value) == layers:  # one entry a layer: keep every kind
            kinds = list(dict.fromkeys(map(repr, value)))
            changes[name] = [next(v for v in value if repr(v) == kinds[min(i, len(kinds) - 1)]) for i in range(4)]
            if name in SIZES:
                changes[name] = [SIZES[name]] * 4
        elif name.endswith("_token_id") and isinstance(value, int | list):
            changes[name] = 2
    if "kv_lora_rank" in changes:
        changes |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in changes else {})
    if "is_decoder" in values:
        changes["is_decoder"] = True
    return type(default)(**changes)


def build(family: str) -> Any:
    config = tiny_config(transformers.AutoConfig.for_model(family))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > 3e7:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for parameter in model.parameters():  # so that nothing hides behind a zero
            parameter.add_(torch.randn_like(parameter) * 0.08 * (parameter.ndim > 1 or not parameter.any()))
    return model


def gradients(model: Any) -> dict[str, torch.Tensor]:
    """On a batch that is longer than the check's probe, and padded differently."""
    ids = torch.randint(3, 96, (3, 70), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, :51] = mask[2, 9:] = 0
    labels = ids.masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)
    loss = model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach()} | {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in found.items()}


def is_exact(family: str, expected: dict[str, torch.Tensor], mesh: Mesh, options: Options) -> bool:
    model = build(family)
    parallelize(model, mesh, options)
    found = gradients(model)
    floor = 1e-3 * max(gradient.abs().max() for gradient in expected.values())
    return all(
        (found.get(name, 0 * value) - value).abs().max() <= 1e-3 * max(value.abs().max(), floor)
        for name, value in expected.items()
    )


def verdict(family: str, meshes: list[tuple[Mesh, Options]]) -> str:
    try:
        model = build(family)
        expected = gradients(model)
    except Exception as error:
        return f"not built: {brief(error)}"
    if fault := find_fault(model):
        return f"refused: {fault}"
    if not is_exact(family, expected, *meshes[0]):
        return "SILENTLY WRONG: under context parallelism"
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            if not is_exact(family, expected, *meshes[1]):
                return "SILENTLY WRONG: under tensor parallelism"
    except ValueError as error:
        if "no tp_plan" not in str(error):
            raise
        return "exact, no tensor plan"
    return "exact, tensor plan in part" if any("ensor" in str(w.message) for w in caught) else "exact"


def take_census(families: list[str]) -> dict[str, str]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    choices = [Options(ulysses_size=1, tile_size=16), Options(tensor_parallel_size=2, activation_checkpointing=True)]
    meshes = [(build_mesh(options, torch.device("cpu"), 2, timedelta(minutes=2)), options) for options in choices]
    verdicts = {}
    for family in families:
        try:
            verdicts[family] = verdict(family, meshes)
        except Exception as error:
            verdicts[family] = f"raises: {brief(error)}"
        if dist.get_rank() == 0:
            print(family, verdicts[family], file=sys.stderr, flush=True)
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    by_outcome = defaultdict(list)
    for family, outcome in spawn(2, take_census, parser.parse_args().families).items():
        by_outcome[outcome.split(":")[0]].append(family)
    print(f"transformers {transformers.__version__}\n\n| Outcome | Count | Model types |\n|---|---|---|")
    for outcome, families in sorted(by_outcome.items()):
        print(f"| {outcome} | {len(families)} | {', '.join(families)} |")
    sys.exit("SILENTLY WRONG" in by_outcome)


if __name__ == "__main__":
    main()
