"""The measures of the presets for games, against published figures."""

import types

import numpy as np
import pytest
from pettingzoo.test import api_test

from benchmarks import game_players
from lightning_rl.envs.examples.kuhn_poker import KuhnPoker


def test_uniform_kuhn_poker_is_exploitable_by_11_24ths_and_an_equilibrium_not_at_all():
    equilibrium = [[0, 1 / 3, 0, 0], [0, 0, 1 / 3, 1 / 3], [0, 1, 1, 1]]  # Kuhn (1950), alpha = 0
    assert game_players.kuhn_exploitability(lambda *_: 0.5) == pytest.approx(11 / 24)
    assert game_players.kuhn_exploitability(lambda c, h: equilibrium[c][h]) == pytest.approx(0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_kuhn_poker_keeps_pettingzoos_protocol():
    api_test(KuhnPoker(), 20)


def test_a_player_who_takes_the_first_free_square_mostly_loses_to_perfect_play():
    first = types.SimpleNamespace(predict=lambda obs: (obs["action_mask"].argmax(), None))
    losses = game_players.tictactoe(first)
    assert 0.2 < losses["lost to random moves"] < 0.5 < losses["lost to perfect moves"]


def test_two_ahead_wins_where_it_can_and_else_blocks():
    board = np.zeros((6, 7, 2), np.int8)
    board[5, :3, 1] = 1
    assert game_players.two_ahead({"observation": board}) == 3
    board[3:, 6, 0] = 1
    assert game_players.two_ahead({"observation": board}) == 6
