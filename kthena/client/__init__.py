"""A small asyncio client for Kubernetes, with watch caches and events. It knows nothing of ModelServing."""
