"""Making a long history fit the context window."""
