# Copy this file to config.yml and change what you like. These are the defaults.
# Every key is optional, and is also a flag: python main.py --epochs 3
# An argument of your own class's constructor is a key too.

# The edge scorer
architecture: biaffine        # mlp, biaffine, disentangled, or your own: mymodel.py:MyModel
mlp_dim: 500                  # the width of its MLPs
mlp_layers: 1                 # their depth, in hidden layers
context_layers: 2             # disentangled only: its own Transformer layers
context_dim: 256              # their width, a multiple of 64
dropout: 0.25                 # the share of features that it drops in training
transformer_activation: gelu  # its activation: gelu, relu, leaky_relu, silu or tanh

# The encoder
encoder: FacebookAI/xlm-roberta-base  # a Hugging Face model, or a directory
encoder_layers: null          # how many of its layers to use; null is two-thirds, so 8 of 12
more_encoders: []             # each gets a run of its own, and they all parse together
finetune_layers: 0            # how many of an encoder's layers to train, from the top
precision: auto               # bf16 if the GPU or CPU has it, else fp32; or fp16; or int8 on a CPU

# The data
treebank: en_ewt              # a UD name on the Hub, a directory, a file or sample; or a list
dev_treebank: null            # the same, to score on; null is the treebank's own dev
limit_train: null             # use only so many training sentences; null is all
limit_dev: null               # the same for dev
limit_per_treebank: null      # the same for the train split of each treebank in a list
limit_segmenter: null         # the same for the segmenter's network, in each language
tasks: [labels, upos]         # learned beside the heads; also xpos, feats, lemmas, segmentation; or all, or none

# Training
epochs: 10                    # passes over the training set
segmenter_epochs: null        # the same for the segmenter; null is 6 to 30, by the treebank's size
batchsize: 32                 # sentences in a batch
gradient_accumulation: 1      # batches in an update
learning_rate: 0.002          # AdamW's, at its peak after the warm-up
encoder_learning_rate: 0.0001 # the same for pretrained weights
betas: [0.9, 0.98]            # AdamW's
weight_decay: 0.01            # AdamW's
seed: 0                       # for the initial weights, the batches and dropout
init_from: null               # a run whose weights to start from
resume: null                  # a run that was stopped, to resume
trust_code: false             # whether it may run its saved copy of a class that has since changed
cuda_device: "0"              # the GPU's index, or cpu; without CUDA, the best other device
cuda_graphs: false            # whether a GPU replays each training step as a CUDA graph

# For headwise self-train only
teachers: 3                   # models in the ensemble that labels the bare sentences
min_confidence: 0.7           # a head, label or tag that it finds less likely is left out
generations: 1                # how many times an ensemble is trained, and labels
student_epochs: 4             # epochs, for the models that train on its labels

# The results
run_name: null                # the run's name on W&B and in the curves; null is the architecture
wandb_project: headwise       # the project on Weights & Biases
wandb_examples: false         # whether to send it a few dev sentences, with their trees
output_dir: null              # a new or empty directory for the run; null makes one in runs/
