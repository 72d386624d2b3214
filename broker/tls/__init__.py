"""A node's certificates: reading them, judging them, and replacing them while it runs."""
