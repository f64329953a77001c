# Three seeds of the presets for games. `python -m benchmarks.games OUTPUT` scores them.
seeds: [0, 1, 2]
set: {trainer.threads: 1}
variants:
  preset:
    base:
      - ppo_tictactoe.yaml
      - ppo_connect_four.yaml
      - ppo_kuhn_poker.yaml
      - ppo_speaker_listener.yaml
      - ppo_spread.yaml
  own critic:
    base: ppo_spread.yaml
    set: {data.central_critic: false}
