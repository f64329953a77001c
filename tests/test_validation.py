"""A setting is held to the type and the bounds in its signature."""

import numpy as np
import pytest

from lightning_rl import DQN, SAC, EnvDataModule, InputError, Trainer


@pytest.mark.parametrize(
    ("cls", "name", "value", "message"),
    [
        (SAC, "batch_size", 0, "model.batch_size: must be at least 1, got 0"),
        (SAC, "batch_size", True, "expected a whole number, got True"),
        (SAC, "batch_size", "0,5", "A comma is ambiguous"),
        (SAC, "tau", 0, "must be above 0 and at most 1"),
        (SAC, "weight_decay", float("nan"), "expected a finite number"),
        (SAC, "max_grad_norm", float("inf"), "expected a finite number"),
        (SAC, "target_entropy", "atuo", "expected a finite number or auto.*Did you mean auto"),
        (SAC, "hindsight", {"goals": 0}, "model.hindsight.goals: must be at least 1"),
        (DQN, "double", 1, "model.double: expected true or false"),
        (DQN, "value_loss", "hubber", "expected one of mse, huber.*Did you mean huber"),
        (Trainer, "threads", 5000, "trainer.threads: must be from 1 to 4096"),
        (EnvDataModule, "resume_env", 1, "data.resume_env: expected one of replay, reset"),
    ],
)
def test_a_wrong_value_is_named_with_what_was_expected(cls, name, value, message):
    with pytest.raises(InputError, match=message):
        cls(**{name: value})


def test_a_right_value_may_come_in_any_form():
    model = SAC(buffer_size=1e6, batch_size=np.int64(8), tau=np.float32(1), target_entropy="AUTO")
    found = (model.buffer_size, model.batch_size, model.tau, model.target_entropy)
    assert list(map(repr, found)) == ["1000000", "8", "1.0", "None"]
