"""What a path or Hub repo holds, and how to turn what training left into a folder that loads."""
