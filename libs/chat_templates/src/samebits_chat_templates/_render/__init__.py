"""Renders a `Chat` with the model's Jinja chat template, and finds the prompt's anchors."""
