"""The provider's side of each wire, without I/O. It shares no code with the client's side."""
