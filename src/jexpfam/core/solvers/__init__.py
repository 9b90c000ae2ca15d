"""Finding members: a point of the domain, and the one with a given mean."""
