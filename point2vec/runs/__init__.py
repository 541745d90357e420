"""Whole runs, built from settings: what fit, validate, test and fewshot do. Internal."""
