"""Starts trainers, replaces those that fail, and forms their process group."""
