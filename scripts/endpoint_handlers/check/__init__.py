"""`check`: what must hold of a staged repo before it is uploaded."""
