# Hopper with its positions only, without the memory that memory.yaml gives it.
seeds: [0, 1, 2]
base: sac_memory_hopper.yaml
set: {trainer.threads: 1, model.memory: null, model.sequence_length: null}
grid: {data.frame_stack: [1, 4]}
