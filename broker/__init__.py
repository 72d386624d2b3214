"""A clustered message broker. Only `broker.client` and `broker.testing` are public."""

__version__ = "0.2.0"
