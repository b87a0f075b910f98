"""The parts of `replay-server bench`: the jobs that it times, and its report."""
