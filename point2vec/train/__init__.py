"""All that needs Lightning: settings, tasks, callbacks, and whole runs."""
