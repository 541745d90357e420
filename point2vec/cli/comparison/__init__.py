"""What `compare` reads, and the tables and curves that it makes of it."""
