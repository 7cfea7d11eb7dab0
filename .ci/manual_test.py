"""Checks that manual.py and api_reference.py find each kind of fault."""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from manual import API_PAGE

# The lines that say BAD are the ones to be reported.
PAGE = """# A `Plan`, twice

[fine](page.md#a-plan-twice), [lost](other.md), [astray](#no-such-heading)

<!-- given: const Plan plan; -->
```cpp
std::vector<std::byte> workspace(plan.workspace_bytes());
LATENTKV_TRY(plan.attend());  // BAD
```

1. In a list:
   ```cpp
   int twice(int value) {
     return 2 * valeu;  // BAD
   }
   ```

```c
int main(void) {
  return puts("no header");  /* BAD */
}
```

```c++ BAD
int under_another_label;
```

```cpp declarations
int outside_the_api_reference();
```
"""

# Each edit of docs/api.md, as old text, new text and a part of the expected message.
API_EDITS = [
    ("cuda_backend(int device", "cuda_backend(long device", "declares `Result<BackendPtr> cuda_"),
    ("int chunk_keys = 512;", "int chunk_keys = 256;", "declares `int chunk_keys = 256`"),
    ("int num_phases() const;", "int num_phases();", "declares `int num_phases()` in Plan"),
    ("int selection_width() const;", "", "lacks `int selection_width() const` in MlaLayer"),
    ("{ exact, fast }", "{ fast, exact }", "declares `enum class Precision"),
    ("class GqaLayer {", "class GqaLayer { public: bool ok() const;", "const` in GqaLayer"),
    ("int rows = 128; int cols = 128;", "int cols = 128; int rows = 128;", "fields of ScaleBlock"),
    ("latentkv/hip.hpp)", "latentkv/cuda.hpp)", "does not link include/latentkv/hip.hpp"),
    ("`LATENTKV_TRY(", "`LATENTKV_ATTEMPT(", "names LATENTKV_ATTEMPT"),
]


def run_checker(script: str, text: str) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "page.md"
        page.write_text(text, encoding="utf-8")
        command = [sys.executable, str(Path(__file__).with_name(script)), str(page)]
        return subprocess.run(command, capture_output=True, text=True, check=False)


class Manual(unittest.TestCase):
    def test_reports_the_faults_of_a_page(self) -> None:
        result = run_checker("manual.py", PAGE)
        self.assertEqual(result.returncode, 1)
        bad = {number for number, line in enumerate(PAGE.splitlines(), 1) if "BAD" in line}
        reported = re.findall(r"page\.md:(\d+):(?:\d+: error| the label)", result.stderr)
        self.assertLessEqual(bad, set(map(int, reported)), result.stderr)
        links = re.findall(r"the link (\S+)", result.stderr)
        self.assertEqual(links, ["other.md", "#no-such-heading"])
        self.assertIn("the label is 'cpp declarations'", result.stderr)


class ApiReference(unittest.TestCase):
    def test_reports_each_difference_from_the_headers(self) -> None:
        text = API_PAGE.read_text(encoding="utf-8")
        for old, new, _ in API_EDITS:
            self.assertIn(old, text)
            text = text.replace(old, new)
        result = run_checker("api_reference.py", text)
        self.assertEqual(result.returncode, 1)
        for _, _, message in API_EDITS:
            self.assertIn(message, result.stderr)


if __name__ == "__main__":
    unittest.main()
