"""Stand-ins for other libraries' replay buffers. They live here because they start a server."""
