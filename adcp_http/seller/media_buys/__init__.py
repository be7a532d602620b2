"""What has been bought: its records, its rules and how it is shown."""
