"""Maps the devices of a mesh to ranks and slices."""

import collections
import dataclasses
import functools
import hashlib
from typing import Any

import jax
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Ranks:
    """A slice is one set of ranks along `axes`. A device's position is `slice * size + rank`."""

    mesh: Any  # A `Mesh`, or an `AbstractMesh` if nothing is to be connected.
    axes: tuple[str, ...]

    @classmethod
    def of(cls, mesh: Any, axis: Any) -> "Ranks":
        if not isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
            raise TypeError(f"Group: mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
        axes = (axis,) if isinstance(axis, str) else axis
        if not isinstance(axes, tuple) or not all(isinstance(name, str) for name in axes):
            raise TypeError(f"Group: axis must be a name or a tuple of names, got {axis!r}")
        if not axes or len(set(axes)) < len(axes) or not set(axes) <= set(mesh.axis_names):
            raise ValueError(
                f"Group: axis must name distinct axes of the mesh {mesh.axis_names}, got {axis!r}"
            )
        return cls(mesh, axes)

    @property
    def _order(self) -> tuple[str, ...]:
        return (*(name for name in self.mesh.axis_names if name not in self.axes), *self.axes)

    @functools.cached_property
    def size(self) -> int:
        return int(np.prod([self.mesh.shape[name] for name in self.axes]))

    @property
    def slices(self) -> int:
        return self.mesh.size // self.size

    @property
    def devices(self) -> list[Any]:
        """The mesh's devices, in order of position. An abstract mesh has none."""
        if self.is_abstract:
            return []
        permutation = [self.mesh.axis_names.index(name) for name in self._order]
        return list(self.mesh.devices.transpose(permutation).flat)

    @property
    def is_abstract(self) -> bool:
        return isinstance(self.mesh, jax.sharding.AbstractMesh)

    @property
    def device(self) -> Any:
        """A device of the mesh's kind. For an abstract mesh that names none, JAX's default."""
        if not self.is_abstract:
            return self.mesh.devices.flat[0]
        if (abstract := self.mesh.abstract_device) is None:
            return jax.local_devices()[0]
        # A real GPU tells its vendor, which the name of its kind may not.
        real = jax.local_devices() if abstract.platform == "gpu" else []
        return next((d for d in real if d.device_kind == abstract.device_kind), abstract)

    @property
    def platform(self) -> str:
        return self.device.platform

    @property
    def launches_overlap(self) -> bool:
        """Whether some process runs programs that different threads launch side by side.

        XLA:CPU does that with programs that use only one of a process's devices.
        """
        counts = collections.Counter(device.process_index for device in self.mesh.devices.flat)
        return self.platform == "cpu" and 1 in counts.values()

    def title(self, position: int) -> str:
        rank = f"rank {position % self.size}"
        return rank if self.slices == 1 else f"{rank} of slice {position // self.size}"

    def local_positions(self) -> list[int]:
        here = jax.process_index()
        return [at for at, device in enumerate(self.devices) if device.process_index == here]

    def slice_of(self, position: int) -> range:
        first = position - position % self.size
        return range(first, first + self.size)

    def position(self) -> jax.Array:
        """Returns this device's position. Every axis of the mesh must be manual."""
        return lax.axis_index(self._order).astype(np.int32)

    def key(self, name: str) -> str:
        """Returns the name by which compiled programs find a group. It is the same in every run."""
        identity = (self.mesh.shape_tuple, [(d.platform, d.id) for d in self.devices], name)
        digest = hashlib.sha256(repr((identity, self.axes)).encode()).hexdigest()
        return "/".join(filter(None, ["+".join(self.axes), name, digest[:12]]))
