"""Stores a winner where groups will find it."""

import contextlib
import dataclasses
from pathlib import Path

from jax_uccl_ep import _tuned
from jax_uccl_ep._extension import native
from jax_uccl_ep._tuned import Entry, Processor
from jax_uccl_ep.tune._build import Builder
from jax_uccl_ep.tune._files import write_whole
from jax_uccl_ep.tune._task import Task


def entry_for(task: Task, processor: Processor, source: str, speedup: float, author: str) -> Entry:
    """It has no library yet."""
    return Entry(
        kernel=task.kernel,
        target=task.target,
        abi=str(native.TUNED_ABI),
        processor=processor.name,
        features=list(processor.features),
        dtype=task.dtype,
        hidden=task.hidden,
        top_k=task.top_k,
        tokens=task.tokens,
        speedup=speedup,
        author=author,
        source=source,
        library="",
    )


def in_the_way_of(entry: Entry) -> Entry | None:
    with contextlib.suppress(OSError, ValueError):
        return Entry.read(_path(entry))
    return None


def install(entry: Entry, library: bytes) -> Path:
    """The library comes first and the old one goes last, so a kill leaves one whole entry."""
    entry, path = dataclasses.replace(entry, library=_tuned.digest(library)), _path(entry)
    old = in_the_way_of(entry)
    write_whole(path.with_name(entry.library_name), library)
    write_whole(path, entry.to_json().encode())
    if old and old.library_name != entry.library_name:
        path.with_name(old.library_name).unlink(missing_ok=True)
    return path


def install_for_gpu(entry: Entry, builder: Builder) -> Path:
    """Builds one library with this winner and the GPU's others, whose entries then name it too."""
    installed = _tuned.find(entry.target, entry.processor).entries
    entries = [*(other for other in installed if other.kernel != entry.kernel), entry]
    library = builder.vendor_library({Task(e.kernel, e.target).header: e.source for e in entries})
    abi = _tuned.gpu_abi(e.source for e in entries)
    for one in entries:
        path = install(dataclasses.replace(one, abi=abi), library)
    return path


def _path(entry: Entry) -> Path:
    return Processor(entry.processor).folder() / f"{entry.stem}.json"
