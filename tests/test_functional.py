import numpy as np
import pytest
import torch

from lightning_rl.functional import (
    categorical_loss,
    categorical_projection,
    generalized_advantages,
    lambda_returns,
    n_step_returns,
    quantile_loss,
    running_returns,
)


def column(*values):
    return torch.tensor(values)[:, None]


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
        torch.ones(4, 1), column(False, False, True, False), torch.zeros(1), 0.9
    )
    assert returns[:, 0].tolist() == pytest.approx([1, 1.9, 2.71, 1])


@pytest.mark.parametrize("with_gradients", [False, True])  # through NumPy, and as on a GPU
@pytest.mark.parametrize("steps", [1, 2, 7, 33])
def test_advantages_and_running_returns_equal_a_plain_loop(steps, with_gradients):
    generator = torch.Generator().manual_seed(steps)
    reward, value, next_value = torch.randn(3, steps, 4, generator=generator).double()
    done, over = torch.rand(2, steps, 4, generator=generator) < 0.2
    over, first = over & done, torch.arange(4.0).double()
    advantages, sums, later, so_far = [], [], 0, first
    for t, u in zip(range(steps), reversed(range(steps)), strict=True):
        later = reward[u] + 0.9 * next_value[u] * ~over[u] - value[u] + 0.72 * (later * ~done[u])
        advantages.insert(0, later)
        sums.append(0.9 * so_far + reward[t])
        so_far = sums[-1] * ~done[t]
    reward.requires_grad_(with_gradients)
    found = generalized_advantages(reward, value, next_value, over, done, 0.9, 0.8)
    torch.testing.assert_close(found, torch.stack(advantages))
    torch.testing.assert_close(
        running_returns(reward, done, first, 0.9), (torch.stack(sums), so_far)
    )


def test_the_quantile_loss_weighs_each_side_of_a_quantile():
    # The midpoints are 1/4 and 3/4. Their errors are 0.5 and 3, and -0.5 and 2.
    loss = quantile_loss(torch.tensor([[0.0, 1]]), torch.tensor([[0.5, 3]]))
    assert loss.tolist() == [(0.125 / 4 + 2.5 / 4 + 0.125 / 4 + 1.5 * 3 / 4) / 4]


def test_the_projection_shares_probability_between_neighbours_and_keeps_it_at_the_edges():
    probabilities, values = torch.tensor([[0.1, 0.2, 0.3, 0.4]]), torch.tensor([[-9, 0.5, 2, 7]])
    found = categorical_projection(probabilities, values, torch.tensor([0.0, 2, 4]))
    assert found[0].tolist() == pytest.approx([0.1 + 0.15, 0.05 + 0.3, 0.4])
    assert categorical_loss(torch.zeros(1, 3), found).item() == pytest.approx(np.log(3))


def test_lambda_returns_end_on_the_value_at_a_time_limit_and_on_nothing_at_termination():
    reward, value = torch.tensor([1.0, 2, 3, 4, 5])[:, None], torch.tensor([10.0, 20, 30, 40, 50])
    terminated, done = (torch.tensor(x)[:, None] > 0 for x in ([0, 0, 1, 0, 0], [0, 1, 1, 0, 0]))
    found = lambda_returns(reward, value[:, None], terminated, done, 0.5, 0.25)
    cut, last = 2 + 0.5 * 20, 5 + 0.5 * 50
    expected = [
        1 + 0.5 * (0.75 * 10 + 0.25 * cut),
        cut,
        3,
        4 + 0.5 * (0.75 * 40 + 0.25 * last),
        last,
    ]
    assert found[:, 0].tolist() == expected
