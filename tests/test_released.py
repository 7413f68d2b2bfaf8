"""What users stored with a release opens whole. The tests of checkpoints and of the torch module have theirs."""

import json
import pickle

import numpy as np

from pycublaslt.planning.candidates import Candidate
from tests.support import released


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
