"""W8A16: 8-bit weights with a scale for each row, and a few rows of BF16."""

from common import layer_data, report, to_device

import pycublaslt as lt

x, weight, bias, reference = layer_data()
for policy, limit in ((lt.PerChannelFp8(), 3e-2), (lt.PerChannelInt8(), 1e-2)):
    layer = lt.Linear(lt.quantize(to_device(weight, "bf16"), policy), to_device(bias, "bf16"))
    report(str(policy), layer.bind(to_device(x[:8], "bf16")), reference[:8], limit)
