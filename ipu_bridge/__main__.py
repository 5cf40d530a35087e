import sys

from ipu_bridge.cli import main

sys.exit(main())
