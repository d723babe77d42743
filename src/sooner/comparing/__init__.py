"""`sooner.compare`: which recipe reaches the plain run's score soonest, on the user's own task."""
