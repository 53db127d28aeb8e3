"""Builds any transformers model at a tiny size, from the defaults of its config."""

import itertools

import torch

MOST_PARAMETERS = 30_000_000
_SIZES = {
    32: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim dim emb_dim d_embed "
    "attention_hidden_size projection_dim out_hidden_size lru_width mm_hidden_size decoder_hidden_size "
    "encoder_hidden_size hidden_dim",
    48: "intermediate_size ffn_dim d_ff n_inner dff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok moe_topk moe_k top_k_experts depth",
    4: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_local_experts num_experts n_routed_experts moe_num_experts",
    16: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim d_head",
    1: "first_k_dense_replace n_group topk_group",
    96: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


# Changes that are tried in turn, for configs whose defaults are incomplete or bind one size to another.
_MENDS = (
    {"head_dim": 16, "num_key_value_heads": 2, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    {"mamba_n_heads": 4, "mamba_d_head": 16, "num_heads": 4, "n_groups": 1},
    {"encoder_hash_byte_group_vocab": 16, "num_kv_shared_layers": 0},
    {"layer_types": ["full_attention", "conv"] * 2},
    {"is_decoder": True, "axial_pos_embds": False},
)


def _shrunk(settings, keep):
    layers = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value, keep)
        elif type(value) is int and name in SIZES and SIZES[name] not in keep:
            value = SIZES[name] if SIZES[name] == 1 else min(value, SIZES[name]) if value > 0 else value
        elif type(value) is int and name.endswith(("_token_id", "_token_index")) and value >= 96:
            value = 1
        elif isinstance(value, list) and len(value) == layers and 4 not in keep:
            value = value[:4]
        small[name] = value
    return small


def small_model(class_name):
    """None where no way of shrinking its config gives a model that is small."""
    import transformers

    kept_sizes = ((), (4,), (16,), (2, 16), (2, 16, 32), (2, 4, 16))
    for mend, keep in itertools.product(({}, *_MENDS), kept_sizes):
        try:
            kind = getattr(transformers, class_name)
            settings = _shrunk(kind.config_class().to_dict(), keep)
            settings.update((name, value) for name, value in mend.items() if name in settings)
            with torch.device("meta"):
                if kind(kind.config_class.from_dict(settings)).num_parameters() > MOST_PARAMETERS:
                    continue
            return randomized(kind(kind.config_class.from_dict(settings)), 0)
        except Exception:
            continue
    return None


def randomized(model, seed):
    """So that no two weights are equal, as norms and biases are at the start."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.copy_(torch.rand(parameter.shape, generator=generator))
    return model
