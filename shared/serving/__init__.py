"""The HTTP server that every endpoint shares."""
