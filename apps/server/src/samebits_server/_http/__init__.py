"""HTTP plumbing that knows no model and no API: connections, origins, the API key, limits, workers and JSON.

Nothing here imports the engine, so the port can be bound before torch is loaded.
"""
