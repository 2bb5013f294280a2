"""Finds two known miscompilations of `wgmma` in sm_90 machine code. Neither shows in the PTX, and both are silent.

- ptxas 12.8, which comes with Triton 3.6 and 3.7, can compute a matrix descriptor from a uniform register that it never
  wrote.
- ptxas before 13.3 can reuse the registers of an asynchronous product that is still running.

As a script, it checks the given cubins, or else every sm_90 kernel in Triton's cache.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import attrs
import triton

_INSTRUCTION = re.compile(r"\s*(?:/\*[0-9a-f]+\*/)?\s*(@!?\w+ )?\s*([A-Z]\S*)\s*(.*?)\s*;")
_PREDICATE = re.compile(r"!?U?P[\dT]")
_NO_RESULT = re.compile(r"ST|LDGSTS|RED\.|BAR|BRA|UTMA|R2P|U?[IFD]SETP|HGMMA")
_REGISTERS = 256
_MOST_GROUPS = 8


@attrs.frozen
class _Instruction:
    text: str
    name: str
    operands: list[str]
    conditional: bool

    def registers(self, kind):
        """Bit masks of the registers of a kind, R or UR, that it writes and that it reads."""
        operands, written = [each for each in self.operands if not _PREDICATE.fullmatch(each)], 0
        if operands and not _NO_RESULT.match(self.name) and (result := re.fullmatch(kind + r"(\d+)", operands[0])):
            wide, double = re.search(r"\.128|LDSM.*\.4", self.name), re.search(r"\.64|WIDE|LDSM.*\.2|CS2R$", self.name)
            written, operands = _mask(result[1], 4 if wide else 2 if double else 1), operands[1:]
        read = 0
        for descriptor, number in re.findall(rf"(gdesc\[)?\b{kind}(\d+)", " ".join(operands)):
            if descriptor:  # Two registers for each factor that is in shared memory.
                read |= _mask(int(number) + 2, 2) | (0 if self.left_factor() else _mask(number, 2))
            else:
                read |= _mask(number, 2 if self.name == "UIADD3.64" else 1)
        return written, read

    def left_factor(self):
        """The registers of a product's left factor, if it is not in shared memory."""
        return _mask(self.operands[1][1:], 4) if re.fullmatch(r"R\d+", self.operands[1]) else 0

    def accumulator(self):
        return 0 if self.operands[0] == "RZ" else _mask(self.operands[0][1:], int(self.name.split("x")[1]) // 2)


def _mask(first, count):
    return (1 << count) - 1 << int(first)


def _parse(sass):
    """The instructions, and for each the numbers of those that can follow it."""
    code, labels = [], {}
    for line in sass.splitlines():
        if label := re.match(r"\s*(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif found := _INSTRUCTION.match(line):
            operands = [each.strip().removesuffix(".reuse") for each in found[3].split(",")]
            code.append(_Instruction(f"{found[2]} {found[3]}", found[2], operands, bool(found[1])))
    successors = []
    for number, each in enumerate(code):
        branches = each.name.startswith("BRA")
        ends = each.name.startswith(("BRA", "EXIT", "RET")) and not each.conditional and len(each.operands) == 1
        following = [labels[re.search(r"\.L\w+", each.text)[0]]] if branches else []
        successors.append([place for place in following + [number + 1] * (not ends) if place < len(code)])
    return code, successors


def _before_each(successors, first, step):
    """A forward data-flow analysis: for each instruction, the union of the bit masks that can reach it."""
    states, changed = {0: first}, True
    while changed:
        changed = False
        for number, following in enumerate(successors):
            if number in states:
                after = step(number, states[number])
                for place in following:
                    if (joined := states.get(place, 0) | after) != states.get(place):
                        states[place], changed = joined, True
    return states


def _unwritten_reads(code, successors):
    uses = [each.registers("UR") for each in code]
    states = _before_each(successors, _mask(0, _REGISTERS), lambda number, unwritten: unwritten & ~uses[number][0])
    return [code[number].text for number, unwritten in states.items() if unwritten & uses[number][1]]


def _early_uses(code, successors):
    """A state has a field for each group of products, the newest lowest: its accumulators, then its left factors."""
    field = 2 * _REGISTERS

    def step(number, busy):
        each = code[number]
        if each.name.startswith("WARPGROUP.DEPBAR"):
            return busy & _mask(0, field * (1 + int(each.operands[1], 16)))
        if each.name.startswith("HGMMA"):
            busy |= each.accumulator() | each.left_factor() << _REGISTERS
            if "gsb0" in each.operands:  # This closes the group. The last field keeps all older ones.
                oldest = busy & _mask(field * _MOST_GROUPS, field)
                busy = (busy ^ oldest) << field | oldest
        return busy

    found = []
    for number, busy in _before_each(successors, 0, step).items():
        if not busy:
            continue
        each, accumulators, factors = code[number], 0, 0
        for group in range(_MOST_GROUPS + 1):
            accumulators |= busy >> field * group & _mask(0, _REGISTERS)
            factors |= busy >> field * group + _REGISTERS & _mask(0, _REGISTERS)
        if each.name.startswith("HGMMA"):  # Products that share an accumulator run in order.
            clash = each.accumulator() & factors
        else:
            written, read = each.registers("R")
            clash = written & (accumulators | factors) | read & accumulators
        if clash:
            found.append(each.text)
    return found


def faults(sass):
    if "HGMMA" not in sass:
        return []
    code, successors = _parse(sass)
    return [
        *(f"reads an unwritten register: {text}" for text in _unwritten_reads(code, successors)),
        *(f"uses a register of a running product: {text}" for text in _early_uses(code, successors)),
    ]


def disassemble(cubin):
    return subprocess.run(
        [triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", cubin], capture_output=True, text=True, check=True
    ).stdout


def _cached_cubins():
    for cubin in sorted(Path(triton.knobs.cache.dir).glob("*/*.cubin")):
        if json.loads(cubin.with_suffix(".json").read_text())["target"]["arch"] == 90:
            yield cubin


def main():
    cubins = sys.argv[1:] or [*_cached_cubins()]
    found = [f"{cubin}: {fault}" for cubin in cubins for fault in faults(disassemble(cubin))]
    print(*found, f"{len(found)} faults in {len(cubins)} kernels", sep="\n")
    sys.exit(bool(found) or not cubins)


if __name__ == "__main__":
    main()
