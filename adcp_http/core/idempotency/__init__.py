"""Never book twice."""
