"""Stock: the days and impressions that are sold, held or blocked, and what is left."""
