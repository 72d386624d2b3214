"""The protocol-neutral broker: sessions, channels, forwarding and operations."""
