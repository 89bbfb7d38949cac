import sys

from highways.cli import main

sys.exit(main())
