#!/usr/bin/env python3
"""Compiles the C and C++ snippets of the Markdown pages, and checks their relative links.

Usage: manual.py [PAGE...]. The default is every tracked page.

A snippet with a `main` is compiled by itself. Any other has the library's headers and namespace,
and unless it defines functions it is the body of one. Names that a snippet takes from the engine
are declared for the rest of the page in a comment, which readers do not see:

    <!-- given: const Plan plan; std::span<std::byte> workspace; -->

Blocks labelled `cpp declarations` are not compiled. They may stand only in docs/api.md, where
api_reference.py compares them with the headers.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
API_PAGE = ROOT / "docs/api.md"
# Any other label is refused, so that no snippet escapes under a new spelling or without one.
UNCOMPILED_LABELS = {"sh", "cmake", "json", "python", "text"}
DECLARATIONS_LABEL = "cpp declarations"
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-Wno-missing-field-initializers"]
WARNINGS += ["-Wno-unused-variable", "-Wno-unused-but-set-variable", "-Wno-unused-function"]

FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
GIVEN = re.compile(r"<!-- given:(.*?)-->", re.DOTALL)
INCLUDE = re.compile(r"^#include.*$", re.MULTILINE)
FUNCTION = re.compile(r"^(?!else\b)\w[\w:<>,&* ]*[ &*]\w+\([^;{]*\) \{", re.MULTILINE)
INLINE_CODE = re.compile(r"`[^`]*`")
LINK = re.compile(r"\]\(([^)\s]+)\)")
HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Language:
    compiler: list[str]
    prelude: str
    body: str  # The function around a snippet of statements.


LANGUAGES = {
    "cpp": Language(
        [os.environ.get("CXX", "c++"), "-x", "c++", "-std=c++20"],
        "#include <latentkv/layers.hpp>\nusing namespace latentkv;",
        "latentkv::Status snippet() {{\n{}\nreturn {{}};\n}}",
    ),
    "c": Language(
        [os.environ.get("CC", "cc"), "-x", "c", "-std=c99"],
        "#include <latentkv/latentkv.h>",
        "int snippet(void) {{\n{}\nreturn 0;\n}}",
    ),
}


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int
    label: str
    code: str
    given: str

    def located(self, code: str) -> str:
        """Makes the compiler report the page's lines."""
        return f'#line {self.line} "{self.page}"\n{code}'

    def is_program(self) -> bool:
        return "int main(" in self.code

    def includes(self) -> str:
        return "\n".join(INCLUDE.findall(self.code))

    def definitions(self) -> str:
        """All but the includes, as it may stand outside any function."""
        names = "".join(f"extern {name};\n" for name in self.given.split(";") if name.strip())
        code = self.located(INCLUDE.sub("", self.code))
        if not FUNCTION.search(self.code):
            code = LANGUAGES[self.label].body.format(code)
        return self.located(names) + code


def snippets_of(page: Path) -> Iterator[Snippet]:
    text = page.read_text(encoding="utf-8")
    for fence in FENCE.finditer(text):
        indent, label, code = fence.groups()
        before = text[: fence.start(3)]
        given = ";".join(GIVEN.findall(before))
        code = re.sub(f"^{indent}", "", code, flags=re.MULTILINE)
        yield Snippet(page, before.count("\n") + 1, label, code, given)


def translation_units(snippets: list[Snippet]) -> Iterator[tuple[Language, str]]:
    """The C++ fragments share one unit, as the headers take nearly all of the time."""
    fragments = []
    for snippet in snippets:
        language = LANGUAGES[snippet.label]
        if snippet.is_program():
            yield language, snippet.located(snippet.code)
        elif snippet.label == "c":
            yield language, "\n".join([language.prelude, snippet.includes(), snippet.definitions()])
        else:
            fragments.append(snippet)
    if fragments:
        parts = [LANGUAGES["cpp"].prelude, *(snippet.includes() for snippet in fragments)]
        for number, snippet in enumerate(fragments):
            parts.append(f"namespace snippet_{number} {{\n{snippet.definitions()}\n}}")
        yield LANGUAGES["cpp"], "\n".join(parts)


def include_options() -> list[str]:
    options = [f"-I{ROOT / 'include'}"]
    if nvcc := shutil.which("nvcc"):
        options += ["-isystem", str(Path(nvcc).resolve().parents[1] / "include")]
    return options


def compile_faults(snippets: list[Snippet]) -> Iterator[str]:
    for language, source in translation_units(snippets):
        command = [*language.compiler, "-fsyntax-only", *WARNINGS, *include_options(), "-"]
        result = subprocess.run(
            command, input=source + "\n", capture_output=True, text=True, check=False
        )
        if result.returncode != 0:
            yield result.stderr


def label_faults(blocks: list[Snippet]) -> Iterator[str]:
    for block in blocks:
        labels = sorted({*LANGUAGES, *UNCOMPILED_LABELS})
        if block.page.resolve() == API_PAGE:
            labels.append(DECLARATIONS_LABEL)
        if block.label not in labels:
            place = f"{block.page}:{block.line - 1}"
            yield f"{place}: the label is '{block.label}', expected one of {labels}"


def prose_of(page: Path) -> str:
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings."""
    headings = HEADING.findall(prose_of(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def link_faults(page: Path) -> Iterator[str]:
    for link in LINK.findall(INLINE_CODE.sub("", prose_of(page))):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            yield f"{page}: the link {link} names no file"
        elif anchor and anchor not in anchors_of(target):
            yield f"{page}: the link {link} names no heading"


def main() -> None:
    pages = [Path(argument) for argument in sys.argv[1:]]
    if not pages:
        os.chdir(ROOT)
        listing = subprocess.check_output(["git", "ls-files", "*.md"], text=True)
        pages = [Path(line) for line in listing.splitlines()]
    blocks = [snippet for page in pages for snippet in snippets_of(page)]
    snippets = [block for block in blocks if block.label in LANGUAGES]
    faults = list(label_faults(blocks))
    faults += [fault for page in pages for fault in link_faults(page)]
    faults += compile_faults(snippets)
    if faults:
        sys.exit("\n".join(faults))
    print(f"manual: {len(pages)} pages checked, {len(snippets)} snippets compiled")


if __name__ == "__main__":
    main()
