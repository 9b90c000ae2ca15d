"""Checks of what users pass, and its broadcasting."""
