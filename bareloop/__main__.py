import sys

from bareloop.cli import main

sys.exit(main())
