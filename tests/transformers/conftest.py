import pytest


@pytest.fixture
def calls(monkeypatch):
    """The fused calls that are made: n for a norm, p for a product, g for a gated one, and r for a residual."""
    from pycublaslt.torch.fusion import operations

    seen, run = [], operations._run_directly

    def watched(recipe, tensors):
        product = "g" if recipe.gate_activation else "p" * bool(recipe.options)
        seen.append("n" * recipe.normed + product + "r" * ("residual" in tensors))
        return run(recipe, tensors)

    monkeypatch.setattr(operations, "_run_directly", watched)
    return seen
