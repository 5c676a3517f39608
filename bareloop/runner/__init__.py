"""Turns that outlive their caller: one `Runner`, on an engine that keeps and runs them."""
