# The most accurate preset: an ensemble of two scorers, on frozen XLM-R large and base.
architecture: disentangled
context_dim: 320
mlp_dim: 256
encoder: FacebookAI/xlm-roberta-large
encoder_layers: 17
more_encoders: [FacebookAI/xlm-roberta-base]
tasks: all
epochs: 16
learning_rate: 0.003
weight_decay: 0.15
