"""The runner, its loops, samplers and hooks."""
