"""From words to subwords, batches and the hidden states of a pretrained Transformer."""
