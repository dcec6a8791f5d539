"""The clocks that generated code reads, by their numbers for `clock_gettime`."""

import sys
import time

PRECISE = time.CLOCK_MONOTONIC
COARSE = 6 if sys.platform == "linux" else PRECISE  # reading it takes a few nanoseconds
