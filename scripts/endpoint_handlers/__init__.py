"""The `endpoint-handlers` command. Handlers run in subprocesses, and are never imported here."""
