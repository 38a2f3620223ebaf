"""`python -m gold`, for launchers such as `accelerate launch -m gold train`."""

import sys

from gold.cli import main

if __name__ == "__main__":
    sys.exit(main())
