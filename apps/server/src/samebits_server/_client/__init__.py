"""Commands that are clients of any OpenAI-compatible server: `samebits bench` and `samebits verify`."""
