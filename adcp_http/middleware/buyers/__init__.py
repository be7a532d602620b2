"""Buyers that are kept in the store, as a worker lets them in."""
