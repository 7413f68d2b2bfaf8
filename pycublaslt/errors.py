"""Every exception that pycublaslt raises."""


class Error(Exception):
    """The base of all of them."""


class ArgumentError(Error, ValueError):
    """An argument has a wrong value, shape or device."""


class ArgumentTypeError(Error, TypeError):
    """An argument, or an array's elements, have a wrong type."""


class UnsupportedError(Error, ValueError):
    """The request is well formed, but this GPU, library or choice cannot run it."""


class CacheMissError(Error, LookupError):
    """Raised when `tune="cached"` finds no stored choice."""


class CheckpointError(Error, ValueError):
    """A checkpoint is missing, damaged or in a layout that cannot be read, or cannot be saved."""


class UnavailableError(Error, RuntimeError):
    """The driver, a GPU or a CUDA library is missing."""


class OutOfMemoryError(Error, MemoryError):
    """Memory is exhausted."""


class CudaError(Error, RuntimeError):
    """A CUDA call or a kernel's compilation failed."""


class CublasLtError(CudaError):
    """Raised when cuBLASLt returns a failure, whose code is in `status`."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status
