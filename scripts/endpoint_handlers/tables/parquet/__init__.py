"""Parquet, through pyarrow, a batch of rows at a time."""
