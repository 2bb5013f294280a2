"""The request log, Prometheus metrics and the dashboard."""
