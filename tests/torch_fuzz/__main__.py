import sys

from torch_fuzz.runner import main

sys.exit(main())
