"""Drafts: tokens that are guessed cheaply, and verified in the pass that would have computed one token anyway.

A draft is accepted only if it is the token that would have been sampled. So nothing here can change an answer.
"""
