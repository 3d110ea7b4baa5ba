"""Answers from an open generation: queries, lookups and recommendations, under filters."""
