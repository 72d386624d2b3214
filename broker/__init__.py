"""A clustered message broker. Only `broker.client` and `broker.testing` are public."""

__version__ = "0.1.0"
