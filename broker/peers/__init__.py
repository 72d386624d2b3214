"""The links between nodes, the calls made over them, and who leads each group."""
