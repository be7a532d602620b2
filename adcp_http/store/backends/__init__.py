"""One file for each database. None holds any feature's logic."""
