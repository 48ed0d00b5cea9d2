"""Sources of sentences: treebanks, the Hub, text files and Python values."""
