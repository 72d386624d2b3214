"""Publishing and consuming at the client's node, the same for every protocol."""
