"""The replicated log, with its two commit rules. No I/O."""
