"""PPO with the LSTMs of sb3-contrib's RecurrentPPO."""

from typing import Any

from lightning_rl.algorithms.ppo import PPO
from lightning_rl.config.imports import ComponentLike
from lightning_rl.validation import Count, validated


class RecurrentPPO(PPO):
    """PPO whose `memory` is an LSTM, through which alone the networks see the observation.

    Args:
        lstm_hidden_size: The width of each LSTM.
        n_lstm_layers: The number of layers in each LSTM.
        memory: By default an LSTM of those sizes.
        shared_lstm: The same as `share_memory`.
        sequence_length: Steps of one training sequence. By default as many as a minibatch allows.
    """

    @validated("model.")
    def __init__(
        self,
        *,
        lstm_hidden_size: Count = 256,
        n_lstm_layers: Count = 1,
        shared_lstm: bool = False,
        memory: ComponentLike | None = None,
        sequence_length: Count | None = None,
        previous_action: bool = False,
        memory_bypass: bool = False,
        n_steps: Count = 128,
        batch_size: Count = 128,
        **kwargs: Any,
    ) -> None:
        sizes = {"size": lstm_hidden_size, "layers": n_lstm_layers}
        super().__init__(
            memory=memory or {"class_path": "LSTM", "init_args": sizes},
            sequence_length=sequence_length or min(n_steps, batch_size),
            previous_action=previous_action,
            memory_bypass=memory_bypass,
            n_steps=n_steps,
            batch_size=batch_size,
            **kwargs,
        )
        self.blueprint.share_memory |= shared_lstm
