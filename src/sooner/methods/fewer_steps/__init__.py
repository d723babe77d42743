"""Methods that change the maths, so that a run needs fewer or cheaper steps."""
