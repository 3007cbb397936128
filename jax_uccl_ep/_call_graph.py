"""Finds the calls of a compiled program whose order among its other calls is fixed by their data.

It reads a serialised HloModuleProto, of which it needs five fields. XLA:CPU orders operations by
the buffers that they use, and a tuple may pass a buffer along that its user never touches. So no
order is assumed through one, nor through a loop or a conditional.
"""

import dataclasses

from jax_uccl_ep._protobuf import fields, integer, numbers, parts

# Field numbers in XLA's hlo.proto.
COMPUTATIONS = 3
INSTRUCTIONS, _COMPUTATION_ID = 2, 5
_OPCODE, _ID, _OPERANDS, _CALLED = 2, 35, 36, 38

_CALLERS = (b"while", b"conditional", b"call")
_UNORDERED = (*_CALLERS, b"tuple", b"opt-barrier", b"add-dependency")
_LOCAL_ID = 2**32 - 1  # Some versions put the computation's id above it.


@dataclasses.dataclass
class _Instruction:
    span: range
    opcode: bytes = b""
    id: int = 0
    operands: tuple[int, ...] = ()
    called: tuple[int, ...] = ()


def lone_calls(module: bytes, mark: bytes) -> list[range]:
    """The bytes of each such instruction, among those that have `mark` in them."""
    # For each computation that has calls: its instructions that do, and whether each is alone.
    holders: dict[int, list[tuple[_Instruction, bool]]] = {}
    for span in parts(module, range(len(module)), COMPUTATIONS):
        if not any(_has(module, span, word) for word in (mark, *_CALLERS)):
            continue
        instructions = [_instruction(module, part) for part in parts(module, span, INSTRUCTIONS)]
        # A computation comes after those that it calls.
        calls = [i for i in instructions if _has(module, i.span, mark) or holders.keys() & i.called]
        if calls:
            number = integer(module, span, _COMPUTATION_ID)
            holders[number] = list(zip(calls, _ordered(instructions, calls), strict=True))

    found: list[range] = []
    crowded: set[int] = set()  # Computations that may run beside another call.
    for number, own in reversed(holders.items()):
        for instruction, alone in own:
            if not alone or number in crowded:
                crowded.update(instruction.called)
            elif not instruction.called:
                found.append(instruction.span)
    return found


def _ordered(instructions: list[_Instruction], calls: list[_Instruction]) -> list[bool]:
    """Whether each call comes before or after every other. Operands precede their users."""
    bits = {call.id: 1 << i for i, call in enumerate(calls)}
    awaited: dict[int, int] = {}  # The calls that have ended once an instruction has.
    related = dict(bits)
    for instruction in instructions:
        before = 0
        for operand in instruction.operands:
            before |= awaited.get(operand, 0)
        if own := bits.get(instruction.id, 0):
            related[instruction.id] |= before
            for other, bit in bits.items():
                related[other] |= own if before & bit else 0
        awaited[instruction.id] = 0 if instruction.opcode in _UNORDERED else before | own
    return [related[call.id].bit_count() == len(calls) for call in calls]


def _has(module: bytes, span: range, word: bytes) -> bool:
    return module.find(word, span.start, span.stop) >= 0


def _instruction(module: bytes, span: range) -> _Instruction:
    instruction = _Instruction(span)
    for field, value in fields(module, span):
        if field == _OPCODE and isinstance(value, range):
            instruction.opcode = module[value.start : value.stop]
        elif field == _ID and isinstance(value, int):
            instruction.id = value & _LOCAL_ID
        elif field == _OPERANDS:
            instruction.operands += tuple(n & _LOCAL_ID for n in numbers(module, value))
        elif field == _CALLED:
            instruction.called += tuple(numbers(module, value))
    return instruction
