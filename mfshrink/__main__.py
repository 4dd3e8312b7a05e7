"""``python -m mfshrink``."""

import sys

from mfshrink.cli.main import console

if __name__ == "__main__":
    sys.exit(console())
