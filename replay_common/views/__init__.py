"""Views: the shapes in which stored steps can be drawn.

Each view is one module here, named as its field in the `View` message of replay.proto. `Items` has
no field there, since it is never asked for by name.
"""
