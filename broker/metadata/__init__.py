"""What this node knows of its cluster: the catalog, the members, and whether that is current."""
