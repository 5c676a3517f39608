"""Reaching a model: these modules do the I/O, and `wires` holds each provider's format."""
