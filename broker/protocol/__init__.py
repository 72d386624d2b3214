"""What clients and nodes both speak: frames, message fields and error codes."""
