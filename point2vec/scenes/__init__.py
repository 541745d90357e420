"""Scans too large for one pass of the encoder: tiles on disk, crops of them, and their task."""
