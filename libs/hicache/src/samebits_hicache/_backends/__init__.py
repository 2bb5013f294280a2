"""Storage backends: the `Store` interface, a folder, and Redis or Valkey."""
