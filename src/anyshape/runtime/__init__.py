"""The runtime: loads and runs compiled programs. It imports no part of the compiler."""

import time

# When `anyshape` was imported. Source files that changed later may not be what is running.
IMPORTED_AT = time.time()
