"""What a failure costs, and what being ready for one does."""
