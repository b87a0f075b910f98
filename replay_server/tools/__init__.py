"""What the commands do as clients of a server. They use only the client's public surface."""
