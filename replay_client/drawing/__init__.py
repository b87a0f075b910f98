"""From Sample responses to a learner's batches."""
