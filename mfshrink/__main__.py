"""``python -m mfshrink``."""

import sys

from mfshrink.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
