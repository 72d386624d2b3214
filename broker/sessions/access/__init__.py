"""Logging in: passwords, login tokens, and where a client may come from."""
