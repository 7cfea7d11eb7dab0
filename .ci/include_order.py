"""Checks that includes point only downwards, and that third-party headers keep to their folders.

Also checks that the examples and the code that they share use only the public API.
"""

import re
import subprocess
import sys
from pathlib import Path

TOP_HEADERS = [
    f"include/latentkv/{name}.hpp" for name in ("latentkv", "layers", "cpu", "cuda", "hip")
]
# From the top down. Folders in one row are on the same level.
LAYERS = [
    ["examples", "tests", "bench", "python/tests"],
    ["python/native", "src/cli", "src/c_api", "include/latentkv/latentkv.h"],
    ["src/program"],
    ["src/timing"],
    ["src/conformance"],
    ["src/io", "include/latentkv/io"],
    ["src/cpu", "cuda", "hip", *TOP_HEADERS],
    ["src/gpu"],
    ["include/latentkv/kernels", "include/latentkv/cpu", "include/latentkv/simd"],
    ["include/latentkv/layer"],
    ["include/latentkv/attention"],
    ["include/latentkv/cache"],
    ["include/latentkv/config"],
    ["include/latentkv/core"],
]
BACK_ENDS = {"src/cpu", "cuda", "hip"}
PUBLIC_API_ONLY = {"examples", "src/program"}
THIRD_PARTY = {
    "nlohmann/": ("src/io", "src/cli", "src/program", "tests"),
    "simdjson": ("src/io",),
    "CLI/": ("src/program",),
    "catch2/": ("tests",),
    "omp.h": ("src/cpu",),
    "ggml": ("examples", "tests", "bench"),
    "cuda_runtime": ("cuda", "src/conformance"),
    "hip/hip_": ("hip", "src/conformance"),
    "boost/": ("tests",),
    "mpi.h": ("examples",),
    "nanobind/": ("python/native", "python/tests"),
}
SEARCHED = [".", "include", "src", "tests", "examples"]
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
DETAIL_NAMESPACE = re.compile(r"\bdetail::|::detail\b")


def layer_of(path: Path) -> tuple[int, str]:
    """The file's depth in LAYERS, and the folder that holds it.

    A private header under detail/ is in the layer of the public folder of the same name.
    """
    path = Path(*(part for part in path.parts if part != "detail"))
    for depth, folders in enumerate(LAYERS):
        for folder in folders:
            if path.is_relative_to(folder):
                return depth, folder
    sys.exit(f"{path}: lies in no layer")


def resolve(source: Path, name: str) -> Path | None:
    for folder in [source.parent, *map(Path, SEARCHED)]:
        if (folder / name).is_file():
            return (folder / name).resolve().relative_to(Path.cwd())
    return None


def violation(source: Path, name: str) -> str | None:
    depth, folder = layer_of(source)
    for prefix, allowed in THIRD_PARTY.items():
        if name.startswith(prefix) and folder not in allowed:
            return f"belongs in {' or '.join(allowed)} only"
    target = resolve(source, name)
    if target is None:
        return None
    target_depth, target_folder = layer_of(target)
    if target_depth < depth:
        return f"points upwards, to {target_folder}"
    if folder != target_folder and {folder, target_folder} <= BACK_ENDS:
        return "belongs to another back end"
    is_public = target.is_relative_to("include") and "detail" not in target.parts
    if folder in PUBLIC_API_ONLY and target_folder not in PUBLIC_API_ONLY and not is_public:
        return "is not a public header"
    return None


def uses_private_names(source: Path) -> bool:
    _, folder = layer_of(source)
    text = source.read_text(encoding="utf-8")
    return folder in PUBLIC_API_ONLY and DETAIL_NAMESPACE.search(text) is not None


def main() -> None:
    patterns = ["*.hpp", "*.cpp", "*.h", "*.cu", "*.cuh", "*.hip", "*.c"]
    listing = subprocess.check_output(["git", "ls-files", *patterns], text=True)
    sources = [Path(line) for line in listing.splitlines()]
    violations = [
        f"{source}: {name} {reason}"
        for source in sources
        for name in INCLUDE.findall(source.read_text(encoding="utf-8"))
        if (reason := violation(source, name))
    ]
    violations += [
        f"{source}: uses latentkv::detail" for source in filter(uses_private_names, sources)
    ]
    if violations:
        sys.exit("\n".join(violations))
    print(f"include order: {len(sources)} files checked")


if __name__ == "__main__":
    main()
