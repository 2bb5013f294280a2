"""The routes, and one handler for each API: OpenAI's three and Anthropic's Messages."""
