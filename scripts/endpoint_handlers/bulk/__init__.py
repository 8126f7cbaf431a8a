"""`run`: send many recordings or rows to a model, write the results, and resume."""
