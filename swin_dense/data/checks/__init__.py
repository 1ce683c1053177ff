"""Checks on a dataset that has been read. Each fixes what it safely can and records the rest."""
