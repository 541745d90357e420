"""The measurements of `benchmark.py`. Each module's `measure` yields rows of its table."""

import os

# Importing point2vec adds its thread settings, which other versions' processes must not inherit.
USERS_ENVIRONMENT = dict(os.environ)
