"""What has run, and the reports on it."""
