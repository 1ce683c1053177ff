"""The plan of a run, the rules that make it, and the config that is built from it."""
