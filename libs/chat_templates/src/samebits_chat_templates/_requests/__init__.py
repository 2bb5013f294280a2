"""Converts OpenAI chat, OpenAI Responses and Anthropic Messages requests to one `Chat`."""
