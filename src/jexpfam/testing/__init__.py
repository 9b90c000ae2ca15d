"""Checks of a family's declaration, for use in tests."""

from jexpfam.testing._check import CheckReport, check_family

__all__ = ["CheckReport", "check_family"]
