"""Which floating-point type a GPU computes in. `plan` asks too, so this imports no torch."""

# Their activations or gradients are reported to exceed fp16's range.
_OVERFLOWING = ("gemma2", "gemma3", "gemma4", "glm4", "qwen3_5", "qwen3_moe")


def gpu_dtype_name(model_type: str, asked: str | None, has_bf16: bool) -> str:
    if asked or has_bf16:
        return asked or "bfloat16"
    return "float32" if model_type.startswith(_OVERFLOWING) else "float16"
