"""Linear layers on NVIDIA GPUs: plan once, execute many times. Importing this loads no CUDA library."""

from . import stored
from .calls.bound import BoundCall
from .calls.operands import Spec, conjugated
from .checkpoints.loading import Checkpoint, load_checkpoint
from .dtypes import DType, cuda_data_type, dtype
from .errors import (
    ArgumentError,
    ArgumentTypeError,
    CacheMissError,
    CheckpointError,
    CublasLtError,
    CudaError,
    Error,
    OutOfMemoryError,
    UnavailableError,
    UnsupportedError,
)
from .functions.casts import cast
from .functions.loss_scaler import LossScaler
from .functions.quantizers import quantize_blocks, quantize_rows
from .layers.experts import ClampedSwiglu, Experts
from .layers.gated import Gated
from .layers.layer import warm_up
from .layers.linear import Linear, MatmulBiasGelu, linear
from .layers.mlp import MLP
from .layers.norm import RMSNorm
from .layers.state import Grads, Saved
from .planning.grouped import grouped_matmul
from .planning.matmul import matmul, plan_matmul
from .planning.plan import Plan
from .planning.planner import clear_memory_cache
from .policies import NoWeightQuant, PerChannelFp8, PerChannelInt8, PerGroupFp4, PerGroupInt4, PerGroupNf4, QuantPolicy
from .precision import AMPConfig, Precision
from .quant.quantizer import quantize
from .quant.weight import QuantizedWeight
from .routes import registered_routes
from .runtime.cuda import gpu_available
from .runtime.scratch import release_scratch, scratch_usage
from .runtime.store import cache_dir
from .saving import save_checkpoint

stored.register_former_names()

__version__ = "0.2.0"

__all__ = [
    "MLP",
    "AMPConfig",
    "ArgumentError",
    "ArgumentTypeError",
    "BoundCall",
    "CacheMissError",
    "Checkpoint",
    "CheckpointError",
    "ClampedSwiglu",
    "CublasLtError",
    "CudaError",
    "DType",
    "Error",
    "Experts",
    "Gated",
    "Grads",
    "Linear",
    "LossScaler",
    "MatmulBiasGelu",
    "NoWeightQuant",
    "OutOfMemoryError",
    "PerChannelFp8",
    "PerChannelInt8",
    "PerGroupFp4",
    "PerGroupInt4",
    "PerGroupNf4",
    "Plan",
    "Precision",
    "QuantPolicy",
    "QuantizedWeight",
    "RMSNorm",
    "Saved",
    "Spec",
    "UnavailableError",
    "UnsupportedError",
    "cache_dir",
    "cast",
    "clear_memory_cache",
    "conjugated",
    "cuda_data_type",
    "dtype",
    "gpu_available",
    "grouped_matmul",
    "linear",
    "load_checkpoint",
    "matmul",
    "plan_matmul",
    "quantize",
    "quantize_blocks",
    "quantize_rows",
    "registered_routes",
    "release_scratch",
    "save_checkpoint",
    "scratch_usage",
    "warm_up",
]
