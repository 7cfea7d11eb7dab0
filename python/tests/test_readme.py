"""The Python examples of the README and the manual. As a script, it runs the README's alone."""

import contextlib
import io
import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def examples_of(page):
    text = (REPOSITORY / page).read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def run(example):
    """An example's last line prints what its comment says."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(example, {})
    assert printed.getvalue() == example.rpartition("  # ")[2]


def test_readme():
    example = examples_of("README.md")[0]
    assert len(example.splitlines()) < 10
    run(example)


def test_manual(monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    examples = [example for example in examples_of("docs/python.md") if "\nprint(" in example]
    assert examples
    for example in examples:
        run(example)


if __name__ == "__main__":
    test_readme()
