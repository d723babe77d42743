"""What single methods cost and save."""
