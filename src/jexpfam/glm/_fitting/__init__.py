"""The entry points that fit, and the routes that they take."""
