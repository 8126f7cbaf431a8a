"""Make whatever training left on disk into a folder that an endpoint loads."""
