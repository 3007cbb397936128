"""Types of the compiled module, which xla_ffi/python/ defines."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, Final

ABI_VERSION: int
PROTOCOL_VERSION: int
DEFAULT_SILENCE: int
MAX_RANKS: int
MAX_LINKS: int
STREAM_FROM_BYTES: int
TUNED_ABI: int
MAX_LANES: int
MAX_QUEUE_PAIRS: int
MAX_BLOCK_THREADS: int
MAX_DEVICE_ARRAYS: int
MAX_DEVICE_RECORD_BYTES: int
MAX_BUFFER_BYTES: int
CHANGED_OPERANDS_TICKET: int
SITE_NAME_CHARS: int
SITE_NUMBER_CHARS: int
SITE_SOURCE_CHARS: int
MAX_SPANS: int
UNIT: int

class BufferLayout:
    def __init__(
        self,
        ranks: int,
        lanes: int,
        staged: bool,
        buffer_bytes: int,
        hosts: Sequence[Sequence[int]],
    ) -> None: ...
    @property
    def has_forwarders(self) -> bool: ...
    @property
    def buffer_bytes(self) -> int: ...
    @property
    def lanes(self) -> int: ...
    @property
    def lane_bytes(self) -> int: ...
    @property
    def registered_bytes(self) -> int: ...
    @property
    def regions_bytes(self) -> int: ...
    @property
    def loopback_bytes(self) -> int: ...
    def device_buffer_bytes(self, local_ranks: int, /) -> int: ...
    def buffer_bytes_for(self, record_bytes: int, /) -> int: ...
    def layout_words(self, tokens: int, experts: int) -> int: ...
    def scratch_bytes(
        self,
        tokens: int,
        top_k: int,
        experts: int,
        capacity: int,
        forwarded: bool,
        dispatch: bool,
        on_device: bool,
    ) -> int: ...
    def ragged_scratch_bytes(self) -> int: ...

class Target(enum.Enum):
    CPU = 0
    GPU = 1
    GPU_GRAPH = 2

class Device:
    @property
    def name(self) -> str: ...
    @property
    def bus_id(self) -> str: ...

class Service(enum.Enum):
    RC = 1
    SRD = 2

class Gpudirect(enum.Enum):
    OFF = 0
    ON = 1
    ALWAYS_FLUSH = 2

class Nic:
    name: Final[str]
    port: Final[int]
    gid_index: Final[int]
    traffic_class: Final[int]
    service_level: Final[int]
    bytes_in_flight: Final[int]
    def __init__(
        self,
        name: str,
        port: int,
        gid_index: int,
        pkey_index: int,
        mtu: int,
        traffic_class: int,
        service_level: int,
        ack_timeout: int,
        bytes_in_flight: int,
        list_posting: bool,
    ) -> None: ...

class Rdma:
    nics: Final[list[Nic]]
    queue_pairs: Final[int]
    dmabuf: Final[bool]
    def __init__(
        self, service: Service, nics: Sequence[Nic], queue_pairs: int, dmabuf: bool
    ) -> None: ...

class Registration:
    method: Final[str]
    flushes: Final[bool]
    refusal: Final[str]

class RankResources:
    def __init__(
        self,
        cores: Sequence[int],
        device: Device | None,
        neighbours: Sequence[int],
        rdma: Rdma | None,
        gpudirect: Gpudirect,
    ) -> None: ...

class Path(enum.Enum):
    IN_PROCESS = 0
    SHARED_MEMORY = 1
    NETWORK = 2

class Link:
    def __init__(self, path: Path, address: str, device_handle: bytes, /) -> None: ...

class Entry:
    text: Final[str]
    number: Final[int | None]
    state: Final[str]
    submitted: Final[int]
    changed: Final[int]

class PeerRecord:
    bytes_sent: Final[int]
    waited: Final[int]
    told: Final[list[int]]
    heard: Final[list[int]]

class RankRecord:
    finished: Final[int]
    calls: Final[list[Entry]]
    peers: Final[list[PeerRecord]]

class Span:
    name: Final[str]
    begin: Final[int]
    end: Final[int]
    writes: Final[int]
    bytes: Final[int]
    arrivals: Final[int]

class Tunable(enum.Enum):
    combine = 0
    expand = 1
    quantize = 2

class Element(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3

class TunedKernel:
    def __init__(
        self, path: str, kernel: Tunable, element: Element, hidden: int, top_k: int, tokens: int, /
    ) -> None: ...
    def serves(self, element: Element, hidden: int, top_k: int, tokens: int, /) -> bool: ...

class Mismatch:
    peer: int
    forwarder: int | None
    what: str

class Group:
    def address(self, position: int, path: Path, /) -> str: ...
    def connect(
        self, links: Mapping[int, Sequence[Link]], timeout: float, /
    ) -> dict[int, list[int]]: ...
    def device_handle(self, position: int, /) -> bytes: ...
    def registration(self, position: int, /) -> Registration | None: ...
    def start(self, reached: Mapping[int, Sequence[int]], /) -> dict[int, list[int]]: ...
    def self_test(self, timeout: float, /) -> dict[int, Mismatch]: ...
    def close(self, linger: float, /) -> None: ...
    def fail(self, error: str, /) -> None: ...
    def failure(self) -> str | None: ...
    def stats(self) -> dict[str, int]: ...
    def records(self, timeout: float, /) -> dict[int, RankRecord]: ...
    def take_spans(self, go_on: bool, /) -> dict[int, list[list[Span]]]: ...
    def take_fault(self) -> list[int] | None: ...

def has_unheard_interrupt() -> bool: ...
def fail_at_exit() -> None: ...
def mute_cout(mute: bool, /) -> None: ...
def make_group(
    layout: BufferLayout,
    slices: int,
    resources: Mapping[int, RankResources],
    secret: bytes,
    listen_host: str,
    proxy_threads: int,
    timeout: float,
    silence: int,
    first_count: int,
    shuffle_seed: int | None,
    sequenced: bool,
    quiet_peers: bool,
    launches_overlap: bool,
    max_blocks: int,
    name: str,
    hosts: Sequence[Sequence[int]],
    tuned: Sequence[TunedKernel],
) -> Group: ...
def create_arena(bytes: int, /) -> int: ...
def run_reference(kernel: Tunable, arena: Any, /) -> None: ...
def open_device(library: str, ordinal: int, /) -> Device: ...
def simt_device(
    ordinal: int, warp_size: int, block_warps: int, resident_blocks: int, seed: int, timeout: float
) -> Device: ...
def publish_group(key: str, group: Group, /) -> None: ...
def withdraw_group(key: str, /) -> None: ...
def take_late_calls(key: str, /) -> int: ...
def record_bytes(top_k: int, routed: bool, scalar_bytes: int, vectors: Sequence[int], /) -> int: ...
def fp8_bytes(channels: int, /) -> int: ...
def cpu_kernels() -> str: ...
def handlers(target: Target, /) -> dict[str, object]: ...
def grouped_matmul_handler() -> object: ...
def grouped_outer_handler() -> object: ...
def block_product_is_tuned(is_16_bit: bool, /) -> bool: ...
def why_not_built(service: Service, /) -> str: ...
def why_not_efa(device: str, /) -> str: ...
def rdma_devices() -> dict[str, str]: ...
def write_to_self(options: Rdma, device: Device | None, timeout: float) -> Registration: ...
def measure_fifo_rate(commands: int, service: Service | None) -> float: ...
def measure_fifo_round_trip(trips: int, /) -> float: ...
def measure_bare_loop(
    tokens: int, top_k: int, capacity: int, row_bytes: int, cores: Sequence[Sequence[int]], /
) -> float: ...
