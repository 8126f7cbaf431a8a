"""Read and write files of rows. Nothing here knows of a model."""
