"""Reads the machine code of our kernels for faults that the compiler has been seen to leave there."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def disassemble(cubin):
    wheels = (Path(entry, "nvidia/cu13/bin") for entry in sys.path)
    disassembler = shutil.which("nvdisasm", path=os.pathsep.join([*map(str, wheels), os.environ["PATH"]]))
    assert disassembler, "nvdisasm comes with the test extra"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([disassembler, "-c", file.name], text=True)


def check_copies(code):
    """ptxas 13.0 can give a hinted copy an odd descriptor register, which is an illegal instruction."""
    assert re.search("LDGSTS|UTMALDG", code) and not re.search(r"desc\[UR\d*[13579]\]", code)
    assert not re.search(r"LDG\S*CONSTANT", code), "a read-only load may be moved ahead of the dependency wait"


def check_bytes(code):
    """ptxas can take the low byte of a 16-bit float by converting its value, which no kernel of ours asks for."""
    assert not re.search(r"F2I\.[US]8\.B?F16", code)


def _lines(code):
    """The labels and the instructions."""
    return [label or text for label, text in re.findall(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(.*?) ?;", code, re.MULTILINE)]


def spills_among_products(code):
    """The most accesses to spilled registers in any basic block that has `mma.sync` instructions."""
    blocks = [block for block in re.split(r"\.L_x_\d+", "\n".join(_lines(code))) if "HMMA" in block]
    return max(len(re.findall(r"\b(LDL|STL)", block)) for block in blocks)


def _written(line):
    found = re.match(r"(?:@\S+ )?(\S+) (?:U?P\w, )*R(\d+)", line)
    if not found or found[1].startswith(("R2UR", "ISETP", "FSETP")):
        return set()
    count = 4 if re.search(r"\.128|M.?88\.4", found[1]) else 2 if re.search(r"\.64|WIDE|CS2R", found[1]) else 1
    return set(range(int(found[2]), int(found[2]) + count))


def overwritten_operands(code):
    """Instructions that write a register which a wgmma may still be reading. ptxas does not always prevent that."""
    lines = _lines(code)
    labels = {line: index for index, line in enumerate(lines) if line.startswith(".L")}
    # Follows every path from each wgmma until all is drained. A state is a place, and the registers of each group
    # that is in flight there, the last of which is not yet committed.
    pending = [(index, (frozenset(),)) for index, line in enumerate(lines) if "GMMA" in line]
    assert pending
    seen, faults = set(pending), set()
    while pending:
        index, groups = pending.pop()
        line = lines[index]
        if found := re.search(r"GMMA\S+ R\d+, R(\d+)", line):
            operand = frozenset(range(int(found[1]), int(found[1]) + 4))
            groups = (*groups[:-1], groups[-1] | operand, *[frozenset()] * ("gsb0" in line))
        elif found := re.search(r"DEPBAR.LE gsb0, 0x(\d)", line):
            groups = groups[-1 - int(found[1]) :]
        elif any(_written(line) & group for group in groups):
            faults.add(line)
        places = [labels[re.search(r"\.L_x_\d+", line)[0]]] if "BRA" in line else []
        places += [] if re.match(r"EXIT|BRA `", line) else [index + 1]
        states = {(place, groups) for place in places if any(groups)} - seen
        seen |= states
        pending += states
    return sorted(faults)
