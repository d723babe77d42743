"""Fine-tuning on padded text: `python -m benchmarks.fine_tuning --help`."""
