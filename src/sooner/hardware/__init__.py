"""What the machine can do, how long its operators take, and torch's process-wide switches."""
