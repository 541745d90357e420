"""Endless random shapes without classes, asked for as `procedural`."""
