"""The `broker` command: a module for each command group, which reach nodes through the client."""
