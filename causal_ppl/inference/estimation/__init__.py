"""Doubly robust scores, and estimates from them."""
