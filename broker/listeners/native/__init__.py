"""The door for the native protocol, which also lets peers in."""
