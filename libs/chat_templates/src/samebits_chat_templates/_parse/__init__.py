"""Parses streamed model output into reasoning, text and tool calls."""
