"""Sentences as tables, and a parser as a spaCy pipeline."""
