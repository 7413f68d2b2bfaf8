"""The cores, the steps that bridge a problem to one, and their table."""

from .base import Route
from .cublaslt.route import CublasLt
from .decode.route import Decode
from .empty import Empty
from .prefill.route import Prefill
from .reference import Reference

# In the order in which the default rule prefers them.
ROUTES: dict[str, Route] = {route.name: route for route in (Prefill(), Decode(), CublasLt(), Empty(), Reference())}


def registered_routes() -> dict[str, str]:
    """Each route's name, and what it accepts."""
    return {name: route.accepts for name, route in ROUTES.items()}
