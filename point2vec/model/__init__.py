"""Trained models: what is stored of them, loading them, and putting them to work."""
