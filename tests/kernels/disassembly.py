"""Lists the memory instructions in a vendor's library, each with its source lines."""

import re
from pathlib import Path

from support import ROOT, require

from jax_uccl_ep.tune.instrument.disassembly import UnavailableError, kernels_in

KERNELS = ("Scatterer", "Gatherer", "Ragged", "Probe")


class Binary:
    def __init__(self, library, target):
        try:
            found = kernels_in(library, target)
        except UnavailableError as error:
            require(False, str(error))
        self.kernels = {name: k for k in found for name in KERNELS if name in k.symbol}
        assert len(self.kernels) == len(found)
        memory = r"(LD|ST)[GL]?\b|MEMBAR" if target.startswith("sm_") else ""
        self.instructions = {
            name: [i for i in kernel.instructions if re.match(memory, i.text)]
            for name, kernel in self.kernels.items()
        }

    def at(self, kernel, file, source):
        """Returns the indices of the instructions of the one line of `file` that holds `source`."""
        text = (ROOT / "xla_ffi" / "gpu" / "kernels" / file).read_text().splitlines()
        (line,) = (number for number, code in enumerate(text, 1) if source in code)
        found = enumerate(self.instructions[kernel])
        return [n for n, i in found if (Path(file).name, line) in i.lines]
