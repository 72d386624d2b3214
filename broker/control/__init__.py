"""Work that brings the cluster into line with its metadata, and that changes its members."""
