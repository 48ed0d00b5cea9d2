# A hyperparameter search: wandb sweep configs/sweep.yml, and then the wandb agent that it prints.
# Other keys come from config.yml. None of these changes the encoder, so the trials share one cache.
program: main.py
project: headwise
method: bayes
run_cap: 20
metric: {name: uas, goal: maximize}
parameters:
  learning_rate: {distribution: log_uniform_values, min: 0.0003, max: 0.01}
  dropout: {min: 0.0, max: 0.5}
  mlp_dim: {values: [128, 256, 500]}
  batchsize: {values: [16, 32, 64]}
  transformer_activation: {values: [gelu, relu, tanh]}
  betas: {values: [[0.9, 0.98], [0.9, 0.999]]}
# Each trial gets a new directory, whatever config.yml says.
command: ["${env}", "${interpreter}", "${program}", "--output_dir=null", "${args}"]
