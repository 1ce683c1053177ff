"""Fits a config to flags and data. Each edit goes by upstream's keys and type names, so users'
own configs take the same flags as the shipped ones."""
