"""Call a model, in this process or at a URL. Nothing here knows of input or output files."""
