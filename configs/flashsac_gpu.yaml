# FlashSAC's published size, for a GPU. Give it as a second --config, after a flashsac preset.
model:
  class_path: FlashSAC
  init_args:
    net_arch: {pi: [128, 128], qf: [256, 256]}
    actor_network: FlashNetwork
    critic_network: FlashNetwork
    n_bins: 101
    learning_rate: {kind: cosine, start: 3e-4, end: 1.5e-4}
    batch_size: 512
    learning_starts: 10_000
    return_steps: 1
trainer:
  max_steps: 1_000_000
