"""The parts of `replay-server peek`: statistics of fields, and an episode as a GIF."""
