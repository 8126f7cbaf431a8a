"""Sentence splitting, tokenizing, and the classifier's back ends."""
