"""A model that runs on this machine, with no key and no server to set up."""

from bareloop.integrations.local.client import open_local

__all__ = ["open_local"]
