"""An HTTP server for hybrid language models that gives the same bits every time."""

__version__ = "0.1.0"
