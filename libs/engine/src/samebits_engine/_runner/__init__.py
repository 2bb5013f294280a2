"""A back end's work from spans to outcomes, which is the same on every device."""
