"""Expert-parallel dispatch and combine for mixture-of-experts models in JAX."""

import pkgutil as _pkgutil

# In a checkout this folder shadows the installed package, which has the compiled module.
__path__ = _pkgutil.extend_path(__path__, __name__)

from jax_uccl_ep import extend, routers
from jax_uccl_ep._src.core.errors import CommunicationError, RoutingError
from jax_uccl_ep._src.core.fp8 import Fp8, Fp8Rows
from jax_uccl_ep._src.core.version import __version__ as __version__
from jax_uccl_ep._src.matmul.grouped_matmul import grouped_matmul
from jax_uccl_ep._src.moe.moe import moe
from jax_uccl_ep._src.ops.combine import combine, combine_start
from jax_uccl_ep._src.ops.dispatch import dispatch, dispatch_start
from jax_uccl_ep._src.ops.options import CapacityFactor
from jax_uccl_ep._src.ops.override import override_ragged_all_to_all
from jax_uccl_ep._src.ops.pending import Pending
from jax_uccl_ep._src.ops.ragged import ragged_all_to_all
from jax_uccl_ep._src.ops.routing import Routing
from jax_uccl_ep._src.ops.scatter import dispatch_like
from jax_uccl_ep._src.runtime.group import Group
from jax_uccl_ep._src.runtime.shared import configure_shared_groups, shared_group
from jax_uccl_ep._src.topology.fabric.options import RdmaOptions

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
    "configure_shared_groups",
    "dispatch",
    "dispatch_like",
    "dispatch_start",
    "extend",
    "grouped_matmul",
    "moe",
    "override_ragged_all_to_all",
    "ragged_all_to_all",
    "routers",
    "shared_group",
]

# Reprs and tracebacks show the public name of a class, not the file that defines it.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
