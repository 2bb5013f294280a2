"""Reduces a tool's JSON Schema, of any draft, to a form that a grammar can enforce.

Tools' schemas come from third parties, so nothing in one is an error: a keyword that is malformed or cannot be
enforced is skipped, and the rest still holds.
"""
