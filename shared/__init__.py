"""Helpers for the handlers, vendored into each published repo."""
