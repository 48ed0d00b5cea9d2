# For about a hundred trees, with headwise train or headwise self-train.
init_from: multilingual
tasks: all
batchsize: 8
epochs: 10
learning_rate: 0.001
