"""The parts of the study of queues. A peer's module is imported only where its library is."""
