"""The buyers' creatives, and the packages that they run in."""
