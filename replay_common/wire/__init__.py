"""The generated messages, and their translation to and from the rest of this package.

Readers here trust nothing: what they return has been checked against its schema and the limits.
"""
