"""The seam for all policy, and the built-in plugins behind the keywords of `BareLoop`."""
