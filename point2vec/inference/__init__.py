"""Trained models at work: loading, exporting, pictures. Only `load` and `Model` are public."""
