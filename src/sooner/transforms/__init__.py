"""Methods that make a step quicker and keep its maths, but for rounding."""
