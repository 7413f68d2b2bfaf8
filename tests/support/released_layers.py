"""The layers that users pickled with release 6495535. Run under that release, this wrote tests/data/layers-v1."""

import pickle
from pathlib import Path

import numpy as np

import pycublaslt as lt
from tests.support.released import ramp

FOLDER = Path(__file__).parents[1] / "data/layers-v1"
IDS, WEIGHTS = np.array([[0, 1], [1, 2], [2, 0]], "i4"), ramp(3, 2) + 1


def layers():
    """Returns each layer with the arguments of a call."""
    norm, x = lt.RMSNorm(ramp(4), eps=0.25, offset=1.0), ramp(3, 4)
    precision = lt.AMPConfig("default", batch_invariant=True)
    linear = lt.Linear(ramp(6, 4), norm=norm, precision=precision, workspace_limit=1024, name="normed")
    linear.note = "an attribute of the user's"
    gated = lt.Gated(lt.Linear(ramp(6, 4), ramp(6), activation="silu"), lt.Linear(-ramp(6, 4)), norm=norm)
    mlp = lt.MLP(gated, lt.Linear(ramp(4, 6)), keep_hidden=True).build(rows=[3], tune="heuristic")
    experts = lt.Experts(ramp(3, 6, 4), ramp(3, 6, 4) + 1, ramp(3, 4, 6), activation=lt.ClampedSwiglu(0.5, 1.25))
    return [(norm, (x,)), (linear, (x,)), (gated, (x,)), (mlp, (x,)), (experts, (x, IDS, WEIGHTS))]


def write():
    import torch

    import pycublaslt.torch as ltt
    from tests.support import released_models

    FOLDER.mkdir()
    (FOLDER / "layers.pickle").write_bytes(pickle.dumps([(layer, layer(*call)) for layer, call in layers()], 4))
    torch.manual_seed(0)
    experts = ltt.convert(released_models.moe(), lt.PerGroupInt4(32), skip="lm_head").model.layers[0].mlp.experts
    del experts.config  # transformers' own pickles need not open in its other versions
    experts.act_fn = torch.nn.SiLU()
    torch.save(
        (experts, experts(released_models.ROWS, torch.tensor(IDS % 2), torch.tensor(WEIGHTS))), FOLDER / "experts.pt"
    )


if __name__ == "__main__":
    write()
