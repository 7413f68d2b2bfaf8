import pytest


@pytest.fixture
def calls(monkeypatch):
    """The fused calls that are made: n for a norm, p for a product, g for a gated one, and r for a residual."""
    from pycublaslt.torch import direct
    from pycublaslt.torch.spec import FusedSpec

    seen, forward = [], direct.forward

    def watched(parse, spec, roles, *others, **options):
        if isinstance(spec, FusedSpec):
            product = "g" if spec.gate_activation else "p" * bool(spec.options)
            seen.append("n" * spec.normed + product + "r" * ("residual" in roles))
        return forward(parse, spec, roles, *others, **options)

    monkeypatch.setattr(direct, "find", lambda *_: None)  # a shortcut would pass `forward` by
    monkeypatch.setattr(direct, "forward", watched)
    return seen
