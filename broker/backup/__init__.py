"""Backup files, and the calls that make one from a running cluster or load one into it."""
