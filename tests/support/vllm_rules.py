"""How vLLM 0.36 chooses a scheme for a group of a compressed-tensors config, for the groups that an export can have.

It was written from vLLM's source, and shares no code with the writer. Each function returns None where vLLM raises.
"""

_WITH_ACTIVATIONS = ("naive-quantized", "float-quantized", "int-quantized")


def _microscaled(weights):
    kind = weights["type"], weights["num_bits"], weights["strategy"], weights["group_size"]
    if kind == ("float", 8, "group", 32) and weights.get("scale_dtype") == "torch.uint8":
        return "mxfp8"
    return {("float", 4, "tensor_group", 16): "nvfp4", ("float", 4, "group", 32): "mxfp4"}.get(kind)


def _is_weight_only(group):
    return group["weights"]["strategy"] in ("channel", "group") and not group.get("input_activations")


def linear_scheme(group):
    weights = group["weights"]
    if scheme := _microscaled(weights):
        return scheme
    if _is_weight_only(group) and group["format"] == "pack-quantized":
        return "wna16"
    is_fp8 = weights["type"] == "float" and weights["strategy"] in ("tensor", "channel", "block")
    if is_fp8 and group["format"] in _WITH_ACTIVATIONS:
        return "fp8 w8a8" if group.get("input_activations") else "fp8 w8a16"
    return None


def experts_scheme(group):
    weights, activations = group["weights"], group.get("input_activations")
    if scheme := _microscaled(weights):
        return scheme
    if _is_weight_only(group):
        return "wna16" if group["format"] == "pack-quantized" else None
    if not activations or not activations["dynamic"] or {weights["type"], activations["type"]} != {"float"}:
        return None
    by_rows = (weights["strategy"], activations["strategy"]) == ("channel", "token")
    return "fp8 w8a8" if by_rows or weights.get("block_structure") == [128, 128] else None
