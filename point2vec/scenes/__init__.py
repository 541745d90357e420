"""Scans too large for one pass of the encoder: tiles on disk, and crops of them. Internal."""
