"""Prefill and decode on separate servers. Only token ids and names go over HTTP; the state goes through the store."""

from .client import PrefillClient
from .protocol import PATH, identity_of
from .route import PrefillRoute

__all__ = ["PATH", "PrefillClient", "PrefillRoute", "identity_of"]
