"""Our checkpoint format, and the published ones. Internal."""
