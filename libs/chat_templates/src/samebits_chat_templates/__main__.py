"""`python -m samebits_chat_templates` is `samebits-template`."""

import sys

from ._cli import main

sys.exit(main())
