"""`python -m samebits_server` is the `samebits` command."""

from .cli import main

raise SystemExit(main())
