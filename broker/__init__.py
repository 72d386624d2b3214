"""A clustered message broker. Only `broker.client` is public; every other module is private."""

__version__ = "0.1.0"
