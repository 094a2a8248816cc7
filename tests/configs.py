"""Parts of the configs of small random models from other families."""

TEXT = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "head_dim": 16,
}
TEXT |= {"num_key_value_heads": 1, "initializer_range": 0.1, "eos_token_id": 509}
QWEN = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
}
QWEN |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
}
GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
}
GEMMA |= {"num_kv_shared_layers": 2, "global_head_dim": 32, "final_logit_softcapping": 2.0}
GEMMA |= {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
CONFIGS = {
    "qwen3_5": {
        "text_config": TEXT | QWEN,
        "vision_config": TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 32},
    },
    "gemma4": {
        "text_config": TEXT | GEMMA,
        "vision_config": TOWER | {"num_hidden_layers": 1, "position_embedding_size": 4},
    },
}

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
