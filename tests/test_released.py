"""What users stored with a release opens whole. The tests of checkpoints and of the torch module have theirs."""

import copy
import io
import json
import pickle

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.planning.candidates import Candidate
from tests.support import released, released_layers


def test_every_tuned_choice_is_still_a_hit(cache_dir):
    files = json.loads((released.FOLDER / "plans.json").read_text())
    (cache_dir / "plans").mkdir(parents=True)
    for name, text in files.items():
        (cache_dir / "plans" / name).write_text(text)
    released.plan_everything("cached")
    released.plan_everything("measure")
    assert {path.name: path.read_text() for path in cache_dir.glob("plans/*")} == files


def test_a_stored_choice_is_free_of_its_kernels_source():
    choice = {"route": "prefill", "pad": False, "fused": [], "settings": {"split": 1, "tile_m": 64, "warpgroups": 2}}
    stored = choice | {"settings": choice["settings"] | {"source": "0123456789abcdef"}}
    assert Candidate.from_json(stored).to_json() == choice


def test_pickled_objects_equal_new_ones():
    old, new = pickle.loads((released.FOLDER / "objects.pickle").read_bytes()), released.objects()
    assert (old["policies"], old["plain"]) == (new["policies"], new["plain"])
    assert old["scaler"].state_dict() == new["scaler"].state_dict()
    for layer, again, expected in zip(old["layers"], pickle.loads(pickle.dumps(old["layers"])), new["layers"]):
        x = released.ramp(3, layer.in_features)
        assert (layer.name, layer._operation, again._operation) == (expected.name, *[expected._operation] * 2)
        assert np.array_equal(layer(x), expected(x)) and np.array_equal(again(x), expected(x))


def test_layers_pickled_with_6495535_give_their_results_and_keep_their_settings():
    pairs = pickle.loads((released_layers.FOLDER / "layers.pickle").read_bytes())
    for (old, expected), (new, call) in zip(pairs, released_layers.layers(), strict=True):
        for layer in (old, pickle.loads(pickle.dumps(old))):
            assert np.array_equal(layer(*call), expected) and np.array_equal(new(*call), expected)
            assert vars(layer).keys() == vars(new).keys()
            assert getattr(layer, "_operation", None) is getattr(new, "_operation", None)
    assert pairs[1][0].note == "an attribute of the user's" and pairs[1][0].norm is pairs[0][0] and pairs[3][0].is_built


def test_experts_pickled_with_6495535_give_their_result(backend, torch):
    pytest.importorskip("transformers")
    from tests.support.released_models import ROWS
    from tests.support.tensors import assert_close

    experts, expected = torch.load(released_layers.FOLDER / "experts.pt", backend.device, weights_only=False)
    call = ROWS, torch.tensor(released_layers.IDS % 2), torch.tensor(released_layers.WEIGHTS)
    for each in (experts, pickle.loads(pickle.dumps(experts)), copy.copy(experts)):
        assert_close(each(*(tensor.to(backend.device) for tensor in call)), expected, 1e-4)


def test_a_new_pickle_names_only_public_classes_and_a_later_format_raises(monkeypatch):
    objects = released.objects(), [layer for layer, _ in released_layers.layers()]

    class Checking(pickle.Unpickler):
        def find_class(self, module, name):
            assert name in lt.__all__ or not module.startswith("pycublaslt")
            return super().find_class(module, name)

    assert len(Checking(io.BytesIO(pickle.dumps(objects))).load()[1]) == 5
    with monkeypatch.context() as patch:
        patch.setattr("pycublaslt.stored.PICKLE_VERSION", 2)
        later = pickle.dumps(objects)
    with pytest.raises(lt.CheckpointError, match="upgrade pycublaslt"):
        pickle.loads(later)


def test_models_from_6495535_give_their_results(backend, torch):
    transformers = pytest.importorskip("transformers")
    import pycublaslt.torch as ltt
    import pycublaslt.transformers  # noqa: F401
    from tests.support import released_models as stored
    from tests.support.tensors import assert_close

    expected, states = (torch.load(stored.FOLDER / name) for name in ("expected.pt", "state-dicts.pt"))
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, stored.TOKENS.to(backend.device)
    models = [("moe", load(folder, device_map=backend.device)) for folder in stored.FOLDER.glob("moe-*")]
    models += [("moe", ltt.from_pretrained(folder, backend.device)) for folder in stored.FOLDER.glob("moe-*")]
    for name, model in (
        ("moe", ltt.convert(stored.moe(), lt.PerGroupInt4(32), skip="lm_head")),
        ("gpt2", ltt.convert(stored.gpt2())),
    ):
        model.to(backend.device).load_state_dict(states[name])
        models.append((name, model))
    assert len(models) == 6
    for name, model in models:
        assert_close(model(tokens).logits, expected[name], 1e-4)
    layers = torch.load(stored.FOLDER / "conv1d-layers.pt", backend.device, weights_only=False)
    assert [tuple(layer.weight.shape) for layer in layers] == [(32, 32), (32, 32), (48, 32), (16, 48)]
    for each in (layers, pickle.loads(pickle.dumps(layers))):
        assert_close(each(stored.ROWS.to(backend.device)), expected["layers"], 1e-4)


def test_a_program_exported_with_6495535_gives_its_result(torch):
    pytest.importorskip("transformers")
    if torch.__version__ < (2, 13):
        pytest.skip("torch 2.13 exported it, and an older torch need not open it")
    from tests.support import released_models as stored
    from tests.support.tensors import assert_close

    found = torch.export.load(stored.FOLDER / "exported.pt2").module()(stored.ROWS)
    assert_close(found, torch.load(stored.FOLDER / "expected.pt")["layers"], 1e-4)
