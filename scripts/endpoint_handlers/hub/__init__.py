"""The commands that change something on the Hub: publish, rollback and deploy."""
