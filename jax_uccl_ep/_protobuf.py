"""Reads serialised protocol buffers in place, so that bytes can be patched where they lie.

JAX ships no Python classes for XLA's messages.
"""

from collections.abc import Iterator


def parts(module: bytes, span: range, field: int) -> list[range]:
    """The places of a repeated message or string."""
    return [v for number, v in fields(module, span) if number == field and isinstance(v, range)]


def integer(module: bytes, span: range, field: int) -> int:
    found = (v for number, v in fields(module, span) if number == field and isinstance(v, int))
    return next(found, 0)


def numbers(module: bytes, value: int | range) -> Iterator[int]:
    """Of a repeated field, packed or not."""
    if isinstance(value, int):
        yield value
        return
    at = value.start
    while at < value.stop:
        number, at = _varint(module, at)
        yield number


def fields(module: bytes, span: range) -> Iterator[tuple[int, int | range]]:
    """Each field's number, and its integer or the place of its bytes."""
    at = span.start
    while at < span.stop:
        tag, at = _varint(module, at)
        if tag & 7 in (1, 5):  # Of a fixed size.
            at += 8 if tag & 7 == 1 else 4
            continue
        value, at = _varint(module, at)
        if tag & 7 == 0:
            yield tag >> 3, value
        else:
            yield tag >> 3, range(at, at := at + value)


def _varint(module: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while module[at] & 0x80:
        value |= (module[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | module[at] << shift, at + 1
