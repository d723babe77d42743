"""Boosts a script that was not written for sooner, from inside its own interpreter."""
