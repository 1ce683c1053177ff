"""Scoring typed results, in one loop."""
