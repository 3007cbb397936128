"""Lets XLA overlap the calls of a GPU program with other work, as it does its own collectives.

`annotate` runs first. XLA then splits each call into a start and a done on its collective stream,
and its scheduler may put other work between them. `amend` runs last, and does three things:

- It ends a call before the next one starts, because two calls must never run at once. By default
  XLA sees to that, with one collective in flight on one stream. But flags lift both limits.
- It ends XLA's collectives before a call that stays on the compute stream. Two kernels that wait
  for peers on different streams could block each other, if ranks began them in different orders.
- It puts a call that overlaps nothing back on the compute stream, which saves two waits between
  streams. XLA does the same for its own collectives.
"""

import itertools
from collections.abc import Callable
from typing import Any

from jax_uccl_ep._src.hlo import proto

_TARGET_PREFIX = "jax_uccl_ep."
_STREAM = "_xla_stream_annotation"
_COLLECTIVE_DONES = ("all-gather-done", "all-reduce-done", "collective-permute-done", "async-done")
# The GPU does no work for these opcodes.
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
_KEPT_BY_CALLER = (
    *("id", "shape", "metadata", "frontend_attributes"),
    *("operand_ids", "control_predecessor_ids"),
)


def annotate(module: Any) -> None:
    """Asks for the collective stream for each call, unless the user has chosen a stream for it.

    This gives the HLO that `compute_on("gpu_stream:collective")` would. That function cannot be
    used, because calls from different places would share one computation, and so one site.
    """
    bodies: list[Any] = []
    numbers = itertools.count(max(computation.id for computation in module.computations) + 1)
    for computation in module.computations:
        shapes = {instruction.id: instruction.shape for instruction in computation.instructions}
        for call in filter(_is_call, computation.instructions):
            chosen = any(entry.key == _STREAM for entry in call.frontend_attributes.entries)
            if not chosen and not _is_in_place(call):
                body = type(computation)(
                    id=next(numbers), execution_thread=computation.execution_thread
                )
                _outline(call, [shapes[number] for number in call.operand_ids], body)
                call.frontend_attributes.entries.add(key=_STREAM, value=b"collective")
                call.frontend_attributes.entries.add(key="inlineable", value=b"false")
                bodies.append(body)
    for body in bodies:  # A computation must come before those that call it.
        module.computations.insert(0, body)


def _outline(call: Any, operand_shapes: list[bytes], body: Any) -> None:
    """Moves a custom call into the empty computation `body`, and makes `call` a call of that.

    XLA could otherwise fuse it with a slice of an operand, and the fusion would have no annotation.
    """
    first = body.id << 32  # An instruction's id starts with its computation's.
    body.name, body.root_id = call.name + b"_body", first + len(operand_shapes)
    for i, shape in enumerate(operand_shapes):
        name = b"%s_operand_%d" % (call.name, i)
        body.instructions.add(
            name=name, opcode="parameter", shape=shape, parameter_number=i, id=first + i
        )
    body.instructions.append(call)
    root = body.instructions[-1]
    root.id, root.operand_ids[:] = body.root_id, range(first, body.root_id)
    outer = type(call)(name=call.name + b"_call", opcode="call", called_computation_ids=[body.id])
    outer.MergeFrom(type(call)(**{field: getattr(call, field) for field in _KEPT_BY_CALLER}))
    call.CopyFrom(outer)
    root.ClearField("control_predecessor_ids")
    root.ClearField("frontend_attributes")


def amend(serialised: bytes) -> bytes | None:
    """Keeps the calls of a scheduled program apart, and makes the idle ones synchronous."""
    if _TARGET_PREFIX.encode() not in serialised:
        return None
    module = proto.Module.FromString(serialised)
    computations = {computation.id: computation for computation in module.computations}
    sequences = {entry.computation_id: entry.sequence for entry in module.schedule.sequences}
    all_calls, in_place = _leading_to(module, _is_call), _leading_to(module, _is_in_place)
    for computation in module.computations:
        calls = all_calls[computation.id]
        if calls and computation.id in sequences:  # A fusion has no schedule.
            sequence = sequences[computation.id].instruction_ids
            dones = [i for i in computation.instructions if i.opcode in _COLLECTIVE_DONES]
            _end_before(sequence, dones, in_place[computation.id])
            idle = _separate(computation, sequence, calls)
            _make_synchronous(computation, sequence, idle)
            for _, done in idle:
                _move_to_thread(done, computation.execution_thread, computations)
    return module.SerializeToString()


def _is_call(instruction: Any) -> bool:
    """Returns whether it is an exchange. The library's other custom calls have no site."""
    is_ours = instruction.custom_call_target.startswith(_TARGET_PREFIX)
    return is_ours and proto.has_mark(instruction, b"site = ")


def _is_in_place(instruction: Any) -> bool:
    """Such a call needs an operand's buffer, which XLA does not promise on another stream."""
    return instruction.custom_call_target.endswith(".ragged_all_to_all")


def _leading_to(module: Any, is_wanted: Callable[[Any], bool]) -> dict[int, set[int]]:
    """Returns each computation's instructions that are wanted, or that call one that is."""
    found: dict[int, set[int]] = {}
    for computation in module.computations:  # A computation comes after those that it calls.
        found[computation.id] = {
            instruction.id
            for instruction in computation.instructions
            if is_wanted(instruction) or any(map(found.get, instruction.called_computation_ids))
        }
    return found


def _end_before(sequence: Any, dones: list[Any], limits: set[int]) -> None:
    """Moves each done up in `sequence`, to before the first of `limits` that follows its start."""
    order = list(sequence)
    for done in dones if limits else ():
        first, last = order.index(done.operand_ids[0]), order.index(done.id)
        end = next((i for i in range(first + 1, last) if order[i] in limits), last)
        order.insert(end, order.pop(last))
    sequence[:] = order


def _separate(computation: Any, sequence: Any, calls: set[int]) -> list[tuple[Any, Any]]:
    """Ends each of `calls` before the next one starts.

    Returns the start and the done of each call that then has no work between the two.
    """
    instructions = {instruction.id: instruction for instruction in computation.instructions}
    pairs = [
        (instructions[done.operand_ids[0]], done)
        for done in computation.instructions
        if done.opcode == "async-done" and done.operand_ids[0] in calls
    ]
    _end_before(sequence, [done for _, done in pairs], calls)
    work = [number for number in sequence if instructions[number].opcode not in _FREE]
    following = dict(itertools.pairwise(work))
    return [(start, done) for start, done in pairs if following[start.id] == done.id]


def _make_synchronous(computation: Any, sequence: Any, pairs: list[tuple[Any, Any]]) -> None:
    """Turns each pair's done into a plain call of what its start runs, and removes the start."""
    replacements = {start.id: done.id for start, done in pairs}
    for start, done in pairs:
        done.opcode = "call"
        done.operand_ids[:] = start.operand_ids
        done.called_computation_ids[:] = start.called_computation_ids
        done.control_predecessor_ids.extend(start.control_predecessor_ids)
        done.ClearField("frontend_attributes")
    for i, instruction in reversed(list(enumerate(computation.instructions))):
        if instruction.id in replacements:
            del computation.instructions[i]
        elif earlier := instruction.control_predecessor_ids:
            earlier[:] = sorted({replacements.get(n, n) for n in earlier} - {instruction.id})
    sequence[:] = [number for number in sequence if number not in replacements]
    # XLA reads an instruction only after those that it follows, and the schedule is such an order.
    places = {number: place for place, number in enumerate(sequence)}
    computation.instructions.sort(key=lambda instruction: places[instruction.id])


def _move_to_thread(caller: Any, thread: bytes, computations: dict[int, Any]) -> None:
    """Gives all that `caller` runs its execution thread, as XLA requires of a plain call."""
    for number in caller.called_computation_ids:
        computations[number].execution_thread = thread
        for instruction in computations[number].instructions:
            _move_to_thread(instruction, thread, computations)
