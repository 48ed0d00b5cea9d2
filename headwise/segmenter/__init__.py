"""From raw text to sentences, tokens and words."""
