import sys

from mxfp4_mm.cli import main

sys.exit(main())
