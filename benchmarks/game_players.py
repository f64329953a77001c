"""Opponents and exact measures for the games that have presets."""

import functools
from collections.abc import Callable
from itertools import permutations, product
from statistics import fmean
from typing import Any

import numpy as np

from lightning_rl.envs.examples.kuhn_poker import HISTORIES, winnings

_LINES = [
    [(row + i * down, column + i * across) for i in range(4)]
    for down, across in ((0, 1), (1, 0), (1, 1), (1, -1))
    for row in range(6 - 3 * down)
    for column in range(7)
    if 0 <= column + 3 * across < 7
]
_FOURS = np.array([[7 * row + column for row, column in line] for line in _LINES])
_THREES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
Board = tuple[int, ...]
"""Of tic-tac-toe: 1 for the player to move, -1 for the other, and 0 for a free square."""


def two_ahead(obs: dict[str, np.ndarray]) -> int:
    """Connect Four: win now, or else leave the opponent no win. Ties are drawn at random."""
    board = obs["observation"][..., 0].astype(int) - obs["observation"][..., 1]

    def dropped(board: np.ndarray, piece: int) -> dict[int, np.ndarray]:
        after = {int(column): board.copy() for column in np.flatnonzero(board[0] == 0)}
        for column, own in after.items():
            own[np.flatnonzero(own[:, column] == 0)[-1], column] = piece
        return after

    def won(board: np.ndarray, piece: int) -> bool:
        return bool((board.ravel()[_FOURS] == piece).all(1).any())

    values = {
        column: 1 if won(after, 1) else -any(won(x, -1) for x in dropped(after, -1).values())
        for column, after in dropped(board, 1).items()
    }
    return int(np.random.choice([x for x in values if values[x] == max(values.values())]))


def tictactoe(policy: Any) -> dict[str, float]:
    """Over both seats and every line of play: the losses to random moves, and to perfect ones."""

    @functools.cache
    def losses(board: Board, is_own_turn: bool, is_perfect: bool) -> float:
        if _is_lost(board) or all(board):
            return float(_is_lost(board) and is_own_turn)
        moves = _moves(board)
        if is_own_turn:
            planes = np.stack([np.equal(board, x).reshape(3, 3) for x in (1, -1)], 2)
            obs = {
                "observation": planes.astype(np.int8),
                "action_mask": np.equal(board, 0).astype(np.int8),
            }
            return losses(moves[int(policy.predict(obs)[0])], False, is_perfect)
        options = [x for x in moves.values() if not is_perfect or -_value(x) == _value(board)]
        return float(np.mean([losses(x, True, is_perfect) for x in options]))

    return {
        f"lost to {name} moves": (losses((0,) * 9, True, flag) + losses((0,) * 9, False, flag)) / 2
        for name, flag in (("random", False), ("perfect", True))
    }


def kuhn_exploitability(bets: Callable[[int, int], float]) -> float:
    """What a best response gains, on average over the seats, of all 64 ways to play each.

    `bets` gives the chance of a bet, from a card and the index of a history.
    """
    chances = {(card, h): bets(card, i) for card in range(3) for i, h in enumerate(HISTORIES)}

    def value(table: Any, cards: Any, history: str) -> float:
        if history not in HISTORIES:
            return winnings(cards, history)
        bet: float = table[cards[len(history) % 2], history]
        return bet * value(table, cards, f"{history}b") + (1 - bet) * value(
            table, cards, f"{history}p"
        )

    def best(seat: int) -> float:
        own, deals = (
            [key for key in chances if len(key[1]) % 2 == seat],
            list(permutations(range(3), 2)),
        )
        tables = (
            chances | dict(zip(own, x, strict=True)) for x in product((0, 1), repeat=len(own))
        )
        return max((-1) ** seat * fmean(value(x, cards, "") for cards in deals) for x in tables)

    return (best(0) + best(1)) / 2


def _moves(board: Board) -> dict[int, Board]:
    """Each free square, with the board that the opponent then sees."""
    free = (square for square, x in enumerate(board) if not x)
    return {i: tuple(-1 if k == i else -x for k, x in enumerate(board)) for i in free}


def _is_lost(board: Board) -> bool:
    return any(all(board[square] == -1 for square in line) for line in _THREES)


@functools.cache
def _value(board: Board) -> int:
    if _is_lost(board):
        return -1
    return max((-_value(x) for x in _moves(board).values()), default=0)
