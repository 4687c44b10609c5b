"""A model's attention shape: from a preset, or from its Hugging Face config.json."""

import json
from dataclasses import dataclass
from pathlib import Path

from mltrace.errors import UsageError
from mltrace.formats.text import FormatError, open_text


@dataclass
class ModelShape:
    """Of the whole model. None is "not given"."""

    q_heads: int | None
    kv_heads: int | None
    head_dim: int | None
    hidden_size: int | None
    max_model_len: int | None


PRESETS = {
    "Qwen3-235B-A22B": ModelShape(64, 4, 128, 4096, 40960),
    "Qwen3-30B-A3B": ModelShape(32, 4, 128, 2048, 40960),
    "Qwen3-8B": ModelShape(32, 8, 128, 4096, 40960),
    "Llama-3.1-8B": ModelShape(32, 8, 128, 4096, 131072),
    "Llama-3.1-70B": ModelShape(64, 8, 128, 8192, 131072),
}


def from_file(path: Path) -> ModelShape:
    try:
        with open_text(path) as file:
            config = dict(json.load(file))
        config |= config.get("text_config") or {}
    except (OSError, ValueError, TypeError, FormatError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read the model's {path} ({reason}). Correct model.") from None
    if config.get("kv_lora_rank"):
        raise UsageError(f"{path} has latent attention, which is other kernels. Choose a model.")

    def number(*keys: str) -> int | None:
        return next((config[key] for key in keys if type(config.get(key)) is int), None)

    heads, hidden = number("num_attention_heads", "n_head"), number("hidden_size", "n_embd")
    kv_heads = number("num_key_value_heads", "multi_query_group_num", "num_kv_heads", "n_head_kv")
    # Falcon's newer models still say multi_query, and its older ones still list KV heads.
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    return ModelShape(
        heads,
        kv_heads or heads,
        # In Qwen3 a head is not the hidden size over the heads.
        number("head_dim", "kv_channels") or (hidden // heads if hidden and heads else None),
        hidden,
        number("max_position_embeddings", "n_positions"),
    )


def find(model: str, cwd: Path) -> ModelShape | Path:
    """A preset, or else the file to read."""
    for name, shape in PRESETS.items():
        if name.lower() == model.lower():
            return shape
    path = cwd / Path(model).expanduser()
    if not path.exists():
        raise UsageError(
            f"model={model} is no preset or file. Name a config.json, or one of "
            f"{', '.join(PRESETS)}."
        )
    return path / "config.json" if path.is_dir() else path
