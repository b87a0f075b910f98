"""Tables to and from files: .npz files, Minari datasets, and from LeRobot datasets."""
