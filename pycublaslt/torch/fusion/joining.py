"""Gives layers that share an input one joint weight."""

import contextlib
from collections.abc import Iterator, Sequence

from ...quant import pairing
from ...quant.weight import QuantizedWeight
from .. import weight_bytes
from ..hooks import communicates
from ..joined import Part
from ..linear import Linear
from ..packing import Packing


def _can_join(layers: Sequence[Linear]) -> bool:
    is_plain = [layer.is_quantized and not any(layer.weight._packing[1:]) and not layer.activation for layer in layers]
    if not all(is_plain) or any(map(communicates, layers)):
        return False
    traits = [(layer.spec.keywords, layer.weight._settled()._shared_traits()) for layer in layers]
    return all(each == traits[0] for each in traits)


def _joint_weight(weights: list[QuantizedWeight], paired: bool) -> QuantizedWeight | None:
    if paired and len(weights) == 1:
        half = weights[0].shape[0] // 2
        weights = [weights[0].narrow(0, start, half) for start in (0, half)]
    with weight_bytes.in_torch_memory():
        return pairing.paired(*weights) if paired else QuantizedWeight.concat(weights)


def join(layers: Sequence[Linear], paired: bool) -> None:
    """Concatenates the layers' weights, if one weight can hold exactly their values.

    `paired` interleaves a gate and an up projection, which may be one layer.
    """
    if _can_join(layers):
        for layer in layers:
            layer.weight._check_no_graph_reads()
        if joint := _joint_weight([layer.weight._settled() for layer in layers], paired):
            packed, sizes = weight_bytes.as_tensor(joint), tuple(layer.weight.shape[0] for layer in layers)
            for position, layer in enumerate(layers):
                layer.weight._repack([packed], Packing.of([joint], part=Part(sizes, position, paired)))


@contextlib.contextmanager
def undone_on_error(layers: Sequence[Linear]) -> Iterator[None]:
    before = [(each.weight, each.weight._tensors, each.weight._packing) for each in layers if each.is_quantized]
    try:
        yield
    except BaseException:
        for weight, tensors, packing in before:
            weight._repack(tensors, packing)
        raise
