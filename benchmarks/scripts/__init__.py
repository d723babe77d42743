"""Measures `sooner run`, the loader and `sooner compare` on scripts that know nothing of sooner."""
