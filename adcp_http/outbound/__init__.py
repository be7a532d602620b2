"""The one way out to a URL that someone else supplied."""
