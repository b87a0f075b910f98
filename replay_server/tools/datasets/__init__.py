"""Tables to and from files: Minari datasets for episodes, and .npz for plain items."""
