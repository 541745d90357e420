"""Scores: metrics, probes on frozen features, corruptions and similarity."""
