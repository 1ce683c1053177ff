"""The portable fast path: the same values as the reference form, with less work."""
