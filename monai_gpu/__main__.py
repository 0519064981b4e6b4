"""Makes ``python -m monai_gpu`` work."""

import sys

from monai_gpu.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
