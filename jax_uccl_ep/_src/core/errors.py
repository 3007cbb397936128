"""The library's exceptions."""


class RoutingError(RuntimeError):
    """A call overflowed its capacity, or met an invalid id or slice. The group stays usable."""


class CommunicationError(RuntimeError):
    """A call timed out, a peer was lost, or the ranks disagreed. The group is no longer usable."""
