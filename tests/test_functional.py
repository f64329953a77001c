import numpy as np
import pytest
import torch

from lightning_rl.functional import generalized_advantages, n_step_returns, running_returns


def column(*values):
    return np.array(values)[:, None]


def test_gae_across_a_termination_and_a_time_limit():
    advantage = generalized_advantages(
        reward=column(1.0, 2, 3, 4, 5),
        value=column(10.0, 20, 30, 40, 50),
        next_value=column(20.0, 999, 40, 70, 60),
        terminated=column(False, True, False, False, False),
        done=column(False, True, False, True, False),
        gamma=0.5,
        gae_lambda=0.5,
    )
    # The one-step errors are 1, -18, -7, -1 and -15. A quarter flows back within an episode.
    assert advantage[:, 0].tolist() == [1 - 18 / 4, -18, -7 - 1 / 4, -1, -15]


def test_gae_with_lambda_1_gives_n_step_returns():
    never, value = column(False, False, False), column(7.0, 8, 9)
    advantage = generalized_advantages(
        column(1.0, 2, 4), value, column(8.0, 9, 16), never, never, 0.5, 1
    )
    assert (advantage + value)[:, 0].tolist() == [1 + 1 + 1 + 2, 2 + 2 + 4, 4 + 8]


def test_n_step_returns_stop_at_either_kind_of_end():
    second, never = [False, True, False], [False] * 3
    total, discount, position = n_step_returns(
        torch.full((3, 3), 8.0),
        torch.tensor([never, second, never]),
        torch.tensor([never, never, second]),
        0.5,
    )
    assert (total.tolist(), position.tolist()) == ([14, 12, 12], [2, 1, 1])
    assert discount.tolist() == [0.125, 0, 0.25]


def test_the_running_return_starts_again_after_a_time_limit():
    returns, _ = running_returns(
        np.ones((4, 1)), column(False, False, True, False), np.zeros(1), 0.9
    )
    assert returns[:, 0] == pytest.approx([1, 1.9, 2.71, 1])
