import sys

from opinfo.sweep import main

sys.exit(main())
