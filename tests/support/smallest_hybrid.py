"""The sizes of a hybrid model that is small enough for Triton's interpreter."""

SMALLEST = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_value_head_dim": 16,
    "vocab_size": 101,
    "eos_token_id": 0,
}
