"""Intakes: how arriving steps reach the store, and in what units they leave it."""
