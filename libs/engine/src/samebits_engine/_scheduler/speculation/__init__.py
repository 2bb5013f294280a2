"""Speculative decoding: draft tokens cheaply, and verify them in the pass that would have computed one token anyway.

A draft is accepted only if it is the token that would have been sampled, so nothing here can change an answer.
"""
