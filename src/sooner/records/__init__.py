"""What is remembered of each run, and what follows from that. Nothing here imports torch."""
