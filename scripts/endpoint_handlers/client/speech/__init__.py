"""Recordings of any length to an endpoint, through a gateway whose limits are not known.

These modules import the model folder's `shared`, so they are imported once it is on the path.
"""
