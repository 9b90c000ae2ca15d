"""Families from families."""
