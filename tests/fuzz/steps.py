"""The kernels for training and the microscaling quantizers, by their tests' checks at random sizes. Needs torch."""

import torch

import pycublaslt.torch as ltt
from tests.problem import test_microscaling
from tests.support.problems import Draw
from tests.training import test_core, test_loss

# The checks of the norm and the loss allow a share of a typical element. In 16 bits, rounding alone sometimes
# exceeds that where a large row's terms cancel, so those dtypes are left to the tests' fixed sizes.
WIDE = {torch.float32: 5e-5, torch.float64: 1e-11}


class StepsCase:
    def __init__(self, backend, seed):
        self.backend, self.draw = backend, Draw(seed, 10)

    def size(self, least, most):
        """Half of the sizes are aligned."""
        size = int(self.draw.generator.integers(least, most))
        return self.draw.pick(size, size + -size % 8)

    def norm(self):
        dtype = self.draw.pick(*WIDE)
        rows, width = (self.size(8, 300),), self.size(24, self.draw.pick(200, 200, 9000))
        test_core.test_a_linear_layer_trains_through_its_norm(self.backend.device, rows, width, dtype)

    def groups(self):
        offsets = self.draw.generator.integers(-20, 760, self.size(1, 12))
        offsets = sorted(offsets) if self.draw.chance(0.8) else list(offsets)
        types = self.draw.pick(("bf16", None), ("fp16", None), ("bf16", "fp32"), ("fp32", None))
        test_core.test_groups_along_the_sum(self.backend, self.size(1, 200), self.size(1, 300), *types, offsets)

    def loss(self):
        dtype, limit = self.draw.pick(*WIDE.items())
        classes, rows = self.size(2, self.draw.pick(300, 300, 9000)), (self.size(8, 60),)
        options = {"softcap": self.draw.pick(None, 3.0), "reduction": self.draw.pick("sum", "none")}
        x, weight, bias, targets = test_loss.operands(self.backend.device, dtype, classes, rows)
        loss = ltt.linear_cross_entropy(x, weight, targets, bias, **options)
        test_loss.compare(loss, (x, weight, bias), targets, limit, **options)

    def quantizer(self):
        name, dtype = self.draw.pick(*test_microscaling.NAMES), self.draw.pick("fp32", "fp16", "bf16")
        shape = *self.draw.pick((), (2,)), self.size(1, 40), 2 * self.size(9, 128)
        check = test_microscaling.test_a_quantizer_rounds_to_nearest_under_the_least_scale_that_fits
        check(self.backend, name, shape, dtype, self.draw.chance(0.3))

    def choices(self):
        return [{"route": name} for name in ("norm", "groups", "loss", "quantizer")]

    def check(self, choice):
        getattr(self, choice["route"])()

    def check_inputs(self):
        """Its checks make their own inputs."""
