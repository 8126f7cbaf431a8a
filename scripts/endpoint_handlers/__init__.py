"""The `endpoint-handlers` command. Importing it loads neither a handler nor `shared`."""
