"""What a table that is drawn from keeps on disk: all that depends on its ring of steps."""
