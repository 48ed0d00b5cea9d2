"""The saved model and the checkpoint: their formats, loading and migrations."""
