#!/usr/bin/env python3
"""Checks that docs/api.md and the public C++ headers declare the same things.

Usage: api_reference.py [PAGE]

The page's blocks labelled `cpp declarations` and the headers go through one parser, which drops
comments, whitespace, function bodies, private members and `detail` namespaces. Every declaration
must then be on both sides, in the same class, and a struct's fields in the same order. The page
must also link every public header, and its inline code may use only names that the headers have.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from manual import API_PAGE, DECLARATIONS_LABEL, INLINE_CODE, LINK, ROOT, prose_of, snippets_of

DETAIL = re.compile(r"^namespace (\S*detail\S*) \{$.*?^\}  // namespace \1$", re.M | re.DOTALL)
DIRECTIVE = re.compile(r"^#(?:.*\\\n)*.*", re.M)
TOKEN = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"|\[\[.*?\]\]|\w+|::|==|\S', re.DOTALL)
# Comments, attributes, the library's annotation macros, and words that no caller depends on.
IGNORED = re.compile(r"//|/\*|\[\[|LATENTKV_\w+$|(?:inline|virtual|final)$")
CLASS_HEAD = re.compile(r"(?:template < .* > )?(class|struct) (\w+)(?: : .*)?$")
FUNCTION_SUFFIX = re.compile(r"(\)(?: const)?) (?:= 0|: .*)$")  # Pure virtual, or initialisers.
# The page may omit special members, comparisons, overrides and out-of-class definitions.
OPTIONAL = re.compile(r"= (?:default|delete)$|operator ==| override$|^[^(=]*:: \w+ \(")
WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Declaration:
    scope: str  # The enclosing class, or empty.
    text: str  # Tokens joined by single spaces.

    def is_field(self) -> bool:
        is_function = "(" in self.text and "( *" not in self.text
        return bool(self.scope) and not is_function

    def __str__(self) -> str:
        text = re.sub(r" (?=[,:<>()&*.])|(?<=[:<(.]) ", "", self.text)
        return f"`{text}` in {self.scope}" if self.scope else f"`{text}`"


def tokens_of(source: str) -> Iterator[str]:
    return (token for token in TOKEN.findall(DIRECTIVE.sub("", source)) if not IGNORED.match(token))


def read_group(tokens: Iterator[str], opening: str, closing: str) -> list[str]:
    """Consumes a bracketed group whose opening bracket has been read, and returns all of it."""
    group = [opening]
    depth = 1
    for token in tokens:
        group.append(token)
        depth += (token == opening) - (token == closing)
        if depth == 0:
            break
    return group


def read_head(tokens: Iterator[str]) -> tuple[str, str]:
    """Reads up to a `;`, a brace of a scope or body, or an access label. Returns text and end."""
    head: list[str] = []
    for token in tokens:
        if token == "(":
            head += read_group(tokens, "(", ")")
        elif token == "{" and ("enum" in head or head[-1:] == ["="]):
            head += read_group(tokens, "{", "}")
        elif token in ";{}" or (token == ":" and head in (["public"], ["protected"], ["private"])):
            return " ".join(head).replace(", }", "}"), token
        else:
            head.append(token)
    return " ".join(head), ""


def parse(tokens: Iterator[str], scope: str = "", is_public: bool = True) -> Iterator[Declaration]:
    """Yields the public declarations up to the end of the current scope."""
    while True:
        head, end = read_head(tokens)
        class_head = CLASS_HEAD.match(head)
        if end == ":":
            is_public = head == "public"
        elif end == "{" and "namespace" in head.split():
            members = list(parse(tokens))
            if "detail" not in head.split():
                yield from members
        elif end == "{" and class_head and is_public:
            yield Declaration(scope, head)
            yield from parse(tokens, class_head[2], is_public=class_head[1] == "struct")
        else:
            if end == "{":
                read_group(tokens, "{", "}")
            if head and is_public and not head.startswith("static_assert"):
                yield Declaration(scope, FUNCTION_SUFFIX.sub(r"\1", head))
            if end in ("}", ""):
                return


def declaration_faults(documented: list[Declaration], declared: list[Declaration]) -> Iterator[str]:
    for declaration in documented:
        if declaration not in declared:
            yield f"declares {declaration}, which no public header does"
    for declaration in declared:
        if declaration not in documented and not OPTIONAL.search(declaration.text):
            yield f"lacks {declaration}"
    # Designated initialisers must follow the order of the fields.
    fields = [each for each in documented if each.is_field() and each in declared]
    for scope in sorted({field.scope for field in fields}):
        order = [declared.index(field) for field in fields if field.scope == scope]
        if order != sorted(order):
            yield f"does not list the fields of {scope} in the header's order"


def prose_faults(page: Path, headers: dict[Path, str]) -> Iterator[str]:
    prose = prose_of(page)
    linked = {(API_PAGE.parent / link).resolve() for link in LINK.findall(prose)}
    for path in sorted(headers.keys() - linked):
        yield f"does not link {path.relative_to(ROOT)}"
    named = set(WORD.findall(" ".join(INLINE_CODE.findall(prose))))
    known = {word for text in headers.values() for word in WORD.findall(DETAIL.sub("", text))}
    for name in sorted(named - known):
        yield f"names {name}, which no header has outside detail"


def main() -> None:
    page = Path(sys.argv[1]) if len(sys.argv) > 1 else API_PAGE
    headers = {
        path: path.read_text(encoding="utf-8")
        for path in sorted((ROOT / "include").rglob("*.h*"))
        if "detail" not in path.relative_to(ROOT).parts
    }
    sources = [text for path, text in headers.items() if path.suffix == ".hpp"]
    blocks = [block.code for block in snippets_of(page) if block.label == DECLARATIONS_LABEL]
    declared = [each for source in sources for each in parse(tokens_of(source))]
    documented = [each for block in blocks for each in parse(tokens_of(block))]
    faults = [*declaration_faults(documented, declared), *prose_faults(page, headers)]
    if faults:
        sys.exit("\n".join(f"{page} {fault}" for fault in faults))
    print(f"API reference: {len(documented)} declarations of {len(sources)} headers checked")


if __name__ == "__main__":
    main()
