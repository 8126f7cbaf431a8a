"""This endpoint's own parameters and error messages."""
