# The strongest parser that trains in about a quarter of an hour on two CPU cores.
architecture: disentangled
mlp_dim: 256
tasks: all
epochs: 15
learning_rate: 0.004
weight_decay: 0.1
