#!/usr/bin/env python3
"""Checks the compiled GPU kernels of some architectures, from the compilers' own output.

The MMA kernels must use matrix instructions, spill no register and fit the chip's shared memory.
On AMD no other kernel may spill either.

Usage: gpu_kernels.py BUILD_FOLDER CHIP..., where "nvidia" stands for all of NVIDIA's.
It needs the programs that .ci/gpu-toolchain installs.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

KIB = 1024
TOOLS = Path(__file__).resolve().parent.parent / "build-gpu-tools/conda/bin"


@dataclass(frozen=True)
class Chip:
    shared_bytes: int  # The max for one block.
    arch: int  # The value of `Arch` in a kernel's name.
    instructions: tuple[str, ...]  # That every MMA kernel must hold. Empty for a generic chip.


NVIDIA = ("HMMA", "LDSM", "LDGSTS")  # mma.sync, ldmatrix and cp.async, assembled.
CDNA = Chip(64 * KIB, 1, ("v_mfma_f32_16x16x16",))
RDNA3 = Chip(64 * KIB, 2, ("v_wmma_f32_16x16x16",))
RDNA4 = Chip(64 * KIB, 3, ("v_wmma_f32_16x16x16",))
GENERIC = Chip(64 * KIB, 4, ())
CHIPS = {
    "sm_80": Chip(163 * KIB, 0, NVIDIA),
    "sm_86": Chip(99 * KIB, 0, NVIDIA),
    "sm_89": Chip(99 * KIB, 0, NVIDIA),
    "sm_90": Chip(227 * KIB, 0, NVIDIA),
    "sm_100": Chip(227 * KIB, 0, NVIDIA),
    "sm_120": Chip(99 * KIB, 0, NVIDIA),
    **dict.fromkeys(("gfx90a", "gfx942", "gfx950"), CDNA),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151"), RDNA3),
    **dict.fromkeys(("gfx1200", "gfx1201"), RDNA4),
    **dict.fromkeys(("gfx908", "gfx1030"), GENERIC),
}
# Widths, rows, warp rows, slices, keys, stages, type and dynamic shared memory.
TILING = re.compile(r"Widths<(\d+, \d+)>, (\d+), \d+, \d+, \d+, \d+>, \([\w:]+\)\d, (\d+)>")
# Planning passes this one over on a chip that it does not fit, for the same widths in 32 rows.
FOR_LARGE_CHIPS = ("512, 0", "64")


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    spills: int  # Registers that were spilled, or instructions that use a thread's stack.
    static_shared_bytes: int
    code: str


def run(*command: str | Path, folder: Path | None = None) -> str:
    environment = {**os.environ, "PATH": f"{TOOLS}:{os.environ['PATH']}"}
    return subprocess.check_output(command, text=True, env=environment, cwd=folder)


def number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        sys.exit(f"the compiler's output lacks {pattern}")
    return int(match[1])


def demangled(symbol: str) -> str:
    name = run("c++filt", symbol).replace("latentkv::detail::gpu::", "")
    return name[name.index(">(") + 2 :].strip().removesuffix(")")


def machine_code(listing: str, architecture: str) -> str:
    """cuobjdump also lists PTX, and other chips of the same major version."""
    for part in listing.split("Fatbin "):
        if part.startswith("elf") and f"arch = {architecture}\n" in part:
            return part
    sys.exit(f"the library has no code for {architecture}")


def nvidia_kernels(objects: Path, architecture: str) -> list[Kernel]:
    usage = run("cuobjdump", "-arch", architecture, "-res-usage", objects)
    code = run("cuobjdump", "-arch", architecture, "-sass", objects)
    usage, code = machine_code(usage, architecture), machine_code(code, architecture)
    kernels = []
    for body in code.split("Function : ")[1:]:
        symbol = body.split()[0]
        own = usage.split(f"Function {symbol}:")[1]
        spills = len(re.findall(r"\b(?:STL|LDL)\b", body))
        # From sm_90 on the figure includes 1 KiB that the system keeps beside a block's limit.
        static = max(number(r"SHARED:(\d+)", own) - KIB, 0)
        kernels.append(Kernel(demangled(symbol), number(r"REG:(\d+)", own), spills, static, body))
    return kernels


def amd_kernels(objects: Path, architecture: str) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("llvm-objcopy-22", "--dump-section=.hip_fatbin=bundle", objects, "copy", folder=folder)
        target = f"--targets=hipv4-amdgcn-amd-amdhsa--{architecture}"
        files = ("--type=o", "--input=bundle", "--output=code")
        run("clang-offload-bundler-22", "--unbundle", target, *files, folder=folder)
        notes = run("llvm-readelf-22", "--notes", "code", folder=folder)
        code = run("llvm-objdump-22", "--disassemble", "code", folder=folder)
    bodies = dict(re.findall(r"^\w+ <(\w+)>:\n(.*?)(?:\n\n|\Z)", code, re.MULTILINE | re.DOTALL))
    kernels = []
    for entry in notes.split("amdhsa.target:")[0].split("\n  - ")[1:]:
        symbol = re.findall(r"\.symbol:\s+(\w+)\.kd", entry)[0]
        name = demangled(symbol)
        is_own = f"(Arch){CHIPS[architecture].arch}" in name
        if "s_trap" in bodies[symbol]:
            if is_own:
                sys.exit(f"{architecture}: {name} was compiled as a trap")
            continue
        if not is_own:
            sys.exit(f"{architecture}: {name} was compiled, but is another architecture's")
        fields = ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")
        spills = sum(number(rf"\.{field}:\s+(\d+)", entry) for field in fields)
        static = number(r"\.group_segment_fixed_size:\s+(\d+)", entry)
        registers = number(r"\.vgpr_count:\s+(\d+)", entry)
        kernels.append(Kernel(name, registers, spills, static, bodies[symbol]))
    return kernels


def check(architecture: str, kernels: list[Kernel]) -> tuple[str, list[str]]:
    """A line of figures, and the faults."""
    chip = CHIPS[architecture]
    mma_kernels = [kernel for kernel in kernels if re.search(r"Mma\w*Kernel<", kernel.name)]
    must_not_spill = mma_kernels if architecture.startswith("sm_") else kernels
    faults = [
        f"{architecture}: {kernel.name} spills registers"
        for kernel in must_not_spill
        if kernel.spills > 0
    ]
    if chip == GENERIC:
        if not any(kernel.name.startswith("SimtKernel<") for kernel in kernels):
            faults.append(f"{architecture}: no attention kernel was found")
        return f"{architecture}: {len(kernels)} SIMT kernels", faults
    fitting = []
    for kernel in mma_kernels:
        problems = [f"has no {name}" for name in chip.instructions if name not in kernel.code]
        if tiling := TILING.search(kernel.name):
            shared_bytes = int(tiling[3]) + kernel.static_shared_bytes
            if shared_bytes <= chip.shared_bytes:
                fitting.append(shared_bytes)
            elif (tiling[1], tiling[2]) != FOR_LARGE_CHIPS or chip.shared_bytes != 99 * KIB:
                problems.append(f"needs {shared_bytes} bytes of shared memory")
        elif "MmaKernel<" in kernel.name:
            problems.append("does not state its shared memory")
        faults += [f"{architecture}: {kernel.name} {problem}" for problem in problems]
    if not fitting:
        return "", [*faults, f"{architecture}: no attention kernel was found"]
    figures = (
        f"{architecture}: {len(mma_kernels)} MMA kernels of {len(kernels)}; at most "
        f"{max(kernel.registers for kernel in mma_kernels)} registers and {max(fitting) / KIB:.1f} "
        f"of {chip.shared_bytes // KIB} KiB of shared memory"
    )
    return figures, faults


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    build = Path(sys.argv[1]).resolve()
    architectures = [name for name in sys.argv[2:] if name != "nvidia"]
    if "nvidia" in sys.argv[2:]:
        architectures += [name for name in CHIPS if name.startswith("sm_")]

    def inspect(architecture: str) -> tuple[str, list[str]]:
        vendor = "cuda" if architecture.startswith("sm_") else "hip"
        read = nvidia_kernels if vendor == "cuda" else amd_kernels
        files = build.glob(f"{vendor}/CMakeFiles/*/instantiations/*.o")
        kernels = [kernel for file in files for kernel in read(file, architecture)]
        return check(architecture, kernels)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reports = list(pool.map(inspect, architectures))
    print("\n".join(figures for figures, _ in reports))
    if faults := [fault for _, found in reports for fault in found]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
