"""An environment as a service, and its clients."""

from rolltree.server.client import AsyncClient, Client, ServerError
from rolltree.server.running import serving

__all__ = ["AsyncClient", "Client", "ServerError", "serving"]
