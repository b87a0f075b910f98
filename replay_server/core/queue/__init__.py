"""A queue: groups that wait in a line at each stage, and the leases on them."""
