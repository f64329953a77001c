"""Which keys of a Dict observation the actor sees, and which the critic."""

from collections.abc import Sequence

from gymnasium.spaces import Dict

from lightning_rl.envs.spaces import key_name
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError

_ACTOR_GROUPS, _CRITIC_GROUP = ("actor", "policy"), "critic"


def hidden_keys(
    spec: EnvSpec,
    critic_only: Sequence[str] | None,
    actor_only: Sequence[str] | None,
    is_simulator: bool,
) -> dict[str, list[str]]:
    """The two settings, completed from a simulator's own groups of observations."""
    space = spec.observation_space
    keys = list(map(key_name, space)) if is_simulator and isinstance(space, Dict) else []
    for_actor = [key for key in keys if key in _ACTOR_GROUPS]
    privileged = [_CRITIC_GROUP] if for_actor and _CRITIC_GROUP in keys else []
    if critic_only or actor_only or not for_actor:
        named = {"critic_only": list(critic_only or ()), "actor_only": list(actor_only or ())}
        unnamed = [key for key in privileged if not any(key in one for one in named.values())]
        return {**named, "critic_only": named["critic_only"] + unnamed}
    others = [key for key in keys if key not in (*for_actor, _CRITIC_GROUP, "action_mask")]
    if others and critic_only is None and actor_only is None:
        raise InputError(
            f"data.critic_only: the environment has the observation groups {others} besides "
            f"{for_actor + privileged}, and the actor may not be meant to see them. To hide them "
            f"from it, set data.critic_only: {others}. To show them, set data.critic_only: []."
        )
    return {"critic_only": privileged, "actor_only": for_actor if privileged else []}
