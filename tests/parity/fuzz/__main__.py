import sys

from tests.parity.fuzz.search import main

sys.exit(main())
