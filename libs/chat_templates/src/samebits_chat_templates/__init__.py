"""Chats to tokens and anchors, and tokens back to text."""
