"""Optional parts. Each is imported on demand, by its own name."""
