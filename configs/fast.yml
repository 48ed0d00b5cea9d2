# The fastest parser: every column from raw text, over XLM-R's embeddings alone.
architecture: disentangled
encoder_layers: 0
context_layers: 3
context_dim: 128
mlp_dim: 128
dropout: 0.17
tasks: all
epochs: 32
segmenter_epochs: 10
batchsize: 48
learning_rate: 0.006
weight_decay: 0.2
