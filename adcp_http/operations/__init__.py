"""Health, readiness, metrics, logs, traces and shutdown."""
