"""Everything that needs a GPU, as one command: `make gpu`."""
