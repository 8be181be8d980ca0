"""The `tilefold` command, which is a native program inside the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    """Becomes the command, with the signal handling that Python found at its start."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "tilefold", ["tilefold", *sys.argv[1:]])


if __name__ == "__main__":
    main()
