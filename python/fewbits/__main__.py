import sys

from fewbits._cli import main

sys.exit(main())
