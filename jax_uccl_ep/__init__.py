"""Expert-parallel dispatch and combine for mixture-of-experts models in JAX."""

import pkgutil as _pkgutil

# In a checkout this folder shadows the installed one, which alone has the compiled module.
__path__ = _pkgutil.extend_path(__path__, __name__)

from jax_uccl_ep import routers
from jax_uccl_ep._capacity import CapacityFactor
from jax_uccl_ep._combine import combine, combine_start
from jax_uccl_ep._dispatch import dispatch, dispatch_start
from jax_uccl_ep._errors import CommunicationError, RoutingError
from jax_uccl_ep._fabric.options import RdmaOptions
from jax_uccl_ep._fp8 import Fp8, Fp8Rows
from jax_uccl_ep._group import Group
from jax_uccl_ep._grouped_matmul import grouped_matmul
from jax_uccl_ep._moe import moe
from jax_uccl_ep._pending import Pending
from jax_uccl_ep._routing import Routing
from jax_uccl_ep._scatter import dispatch_like

__version__ = "0.1.0"

__all__ = [
    "CapacityFactor",
    "CommunicationError",
    "Fp8",
    "Fp8Rows",
    "Group",
    "Pending",
    "RdmaOptions",
    "Routing",
    "RoutingError",
    "combine",
    "combine_start",
    "dispatch",
    "dispatch_like",
    "dispatch_start",
    "grouped_matmul",
    "moe",
    "routers",
]
