"""What callers hand to the engine and get back from it: options, requests, events and statistics."""
