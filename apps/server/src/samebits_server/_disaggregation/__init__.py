"""Prefill/decode disaggregation. Token ids and fingerprints go over HTTP; KV and state go through the store."""

from .protocol import PATH, identity_of
from .route import PrefillRoute

__all__ = ["PATH", "PrefillRoute", "identity_of"]
