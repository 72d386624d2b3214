"""Definitions, routing, policies and users. No I/O."""
