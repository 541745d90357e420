"""From a folder of objects, or from arrays, to batches."""
