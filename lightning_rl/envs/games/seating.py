"""Which seats of a game each policy takes, and what it then observes."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from lightning_rl.envs.games.roster import Kind, Roster
from lightning_rl.envs.spaces import SEAT, SINGLE, STATE, describe
from lightning_rl.envs.spec import EnvSpec, shortened
from lightning_rl.errors import InputError
from lightning_rl.validation import suggestion


def seats_named(roster: Roster, patterns: Any, setting: str) -> list[int]:
    """The seats of the agents that names or patterns such as `red_*` stand for."""
    if roster.agents is None:
        raise InputError(f"{setting}: names agents, so the game must list its `possible_agents`.")
    found: list[int] = []
    for pattern in map(str, patterns if isinstance(patterns, list | tuple) else [patterns]):
        own = [
            i for i, x in enumerate(roster.names) if x == pattern or fnmatch.fnmatchcase(x, pattern)
        ]
        if not own:
            raise InputError(
                f"{setting}: the game has no agent {pattern!r}.{suggestion(pattern, roster.names)} "
                f"Its agents are {', '.join(roster.names)}."
            )
        found += own
    return sorted(set(found))


def policy_seats(
    roster: Roster, policies: Mapping[str, Any] | None, fixed: Sequence[int]
) -> dict[str, list[int]]:
    """The seats of each policy. Without `policies`, each kind has one. `fixed` seats need none."""
    found: dict[str, list[int]] = {}
    for kind in () if policies else roster.kinds:
        name = roster.names[kind.seats[0]] if kind.name in found else kind.name
        if seats := [seat for seat in kind.seats if seat not in fixed]:
            found[name] = seats
    owners: dict[int, str] = {}
    for name, patterns in (policies or {}).items():
        setting = f"data.policies.{name}"
        seats = [seat for seat in seats_named(roster, patterns, setting) if seat not in fixed]
        for seat in seats:
            if owners.setdefault(seat, name) != name:
                raise InputError(
                    f"{setting}: {roster.names[seat]!r} belongs to {owners[seat]} too."
                )
            if roster.kind_of[seat] is not roster.kind_of[seats[0]]:
                both = (_shown(roster, one) for one in (seats[0], seat))
                raise InputError(f"{setting}: {', but '.join(both)}. Give each its own policy.")
        found |= {str(name): seats} if seats else {}
    for seat, name in enumerate(roster.names) if policies else ():
        if seat not in owners and seat not in fixed:
            raise InputError(
                f"data.policies: no policy covers {name!r}. Add it there, or to data.opponents."
            )
    if not found:
        raise InputError("data.opponents: takes every seat. Leave at least one agent to learn.")
    return dict(sorted(found.items(), key=lambda pair: pair[1]))  # however a file orders its keys


def own_spec(kind: Kind) -> EnvSpec:
    """The spaces as one agent has them."""
    spec = (kind.observation_space, kind.action_space, kind.masked)
    return EnvSpec(*spec, mask_in_obs=kind.mask_in_obs, wrappers=[])


def policy_spec(
    roster: Roster, name: str, seats: list[int], told: bool, state_size: int
) -> EnvSpec:
    """An agent's spaces. The observation also has its `SEAT` if it is `told`, and any `STATE`."""
    kind = roster.kind_of[seats[0]]
    own, added = kind.observation_space, list[Any]()
    if told and len(seats) > 1 and roster.agents is not None:
        added.append((SEAT, spaces.Discrete(len(seats))))
    if state_size:
        added.append((STATE, spaces.Box(-np.inf, np.inf, (state_size,))))
    parts: Any = [(SINGLE, own)]
    if isinstance(own, spaces.Dict | spaces.Tuple):  # so that its leaves keep their names
        parts = own.items() if isinstance(own, spaces.Dict) else enumerate(own)
    agents = [roster.names[seat] for seat in seats]
    return EnvSpec(
        spaces.Dict([*parts, *added]) if added else own,
        kind.action_space,
        kind.masked,
        mask_in_obs=kind.mask_in_obs,
        wrappers=[],
        seats={"policy": name, "agents": agents, "observation_space": describe(own)},
    )


def _shown(roster: Roster, seat: int) -> str:
    kind = roster.kind_of[seat]
    observed, taken = shortened(kind.observation_space), shortened(kind.action_space)
    return f"{roster.names[seat]!r} observes {observed} and acts in {taken}"
