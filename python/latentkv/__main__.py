"""The `latentkv` command, which is the C++ program that the wheel carries."""

import os
import signal
import sys

from ._config import COMMAND


def main() -> None:
    # Python ignores this signal, and a program that replaces it would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(COMMAND, ["latentkv", *sys.argv[1:]])


if __name__ == "__main__":
    main()
