"""The command line. Its modules import lazily, so that --help does not import PyTorch."""
