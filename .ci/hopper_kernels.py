#!/usr/bin/env python3
"""Checks the sm_90a machine code of Hopper's kernels.

Each must multiply with HGMMA alone, spill nothing, and keep its wgmmas asynchronous.
Usage: hopper_kernels.py BUILD_FOLDER. It needs the programs that .ci/gpu-toolchain installs.
"""

import re
import sys
from pathlib import Path

from gpu_kernels import Kernel, nvidia_kernels

# 6 absorbed kernels, and 3 widths of prefill in 2 types.
EXPECTED_KERNELS = 12
# The setmaxnreg counts of the warpgroups add up to what 384 threads have at this many.
REGISTERS_AT_LAUNCH = 168
# The smallest batch is one PV over 64 keys.
MIN_BATCH = 4
# Most of a thread's 32 logits in the smallest key tile.
MIN_OVERLAPPED_EXPONENTIALS = 24


def wgmma_batches(code: str) -> list[int]:
    """The number of HGMMAs up to each one that closes a group, which it marks with gsb0.

    Where ptxas serialises wgmmas it closes a group, and waits, after every single one.
    """
    batches = [0]
    for instruction in re.findall(r"HGMMA[^;]*", code):
        batches[-1] += 1
        if "gsb0" in instruction:
            batches.append(0)
    return batches[:-1]


def overlaps_softmax(code: str) -> bool:
    """Whether prefill has exponentials between its wait for QK and its wait for PV."""
    between = re.search(r"DEPBAR\.LE gsb0, 0x1(.*?)DEPBAR\.LE gsb0, 0x0", code, re.DOTALL)
    return between is not None and between[1].count("MUFU.EX2") >= MIN_OVERLAPPED_EXPONENTIALS


def problems_of(kernel: Kernel) -> list[str]:
    batches = wgmma_batches(kernel.code)
    failed = {
        "has no HGMMA": not batches,
        "has serialised wgmmas": any(batch < MIN_BATCH for batch in batches),
        "uses mma.sync": re.search(r"\bHMMA", kernel.code) is not None,
        "waits for PV before its softmax": "Prefill" in kernel.name
        and not overlaps_softmax(kernel.code),
        "spills registers": kernel.spills > 0,
        "has lost its setmaxnreg": "USETMAXREG" not in kernel.code,
        f"starts with {kernel.registers} registers": kernel.registers != REGISTERS_AT_LAUNCH,
    }
    return [problem for problem, has_failed in failed.items() if has_failed]


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    files = Path(sys.argv[1]).resolve().glob("cuda/sm90/**/*.o")
    kernels = [kernel for file in files for kernel in nvidia_kernels(file, "sm_90a")]
    wgmma = [kernel for kernel in kernels if "Wgmma" in kernel.name]
    faults = [f"{kernel.name} {problem}" for kernel in wgmma for problem in problems_of(kernel)]
    faults += [f"{k.name} spills registers" for k in kernels if k not in wgmma and k.spills > 0]
    if len(wgmma) != EXPECTED_KERNELS:
        faults.append(f"found {len(wgmma)} wgmma kernels, expected {EXPECTED_KERNELS}")
    if faults:
        sys.exit("\n".join(f"sm_90a: {fault}" for fault in faults))
    print(f"sm_90a: {len(wgmma)} wgmma kernels use HGMMA, none serialised, and spill nothing")


if __name__ == "__main__":
    main()
