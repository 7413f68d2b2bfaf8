"""Type names for torch's objects."""

from typing import Any, TypeAlias

# A module that is used through attributes which `nn.Module` does not declare, such as a transformers model or any kind
# of linear layer. torch's own annotations would make each of those a `Tensor | Module`.
DuckModule: TypeAlias = Any
