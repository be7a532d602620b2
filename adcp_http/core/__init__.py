"""The AdCP pipeline. It knows no HTTP."""
