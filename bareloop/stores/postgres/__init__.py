"""Conversations in PostgreSQL, shared by many machines."""
