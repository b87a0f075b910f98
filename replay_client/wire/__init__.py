"""The generated messages, and their translation to and from `replay_client.data`.

Readers here trust nothing: what they return has been checked against its schema and the limits.
"""
