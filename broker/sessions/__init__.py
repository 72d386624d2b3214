"""A client's side of the broker, whatever its protocol: its session, channels and consumers."""
