"""Reaching a model: HTTP, connections and failover above, the wires without I/O below."""
