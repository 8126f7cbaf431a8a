"""`run`: many recordings or rows through one model, here or at an endpoint."""
