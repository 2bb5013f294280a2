"""What all APIs share: a request becomes engine requests, and the engine's tokens become text and tool calls."""
