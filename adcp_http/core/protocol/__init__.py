"""What each AdCP release says: its schemas, and how releases differ."""
