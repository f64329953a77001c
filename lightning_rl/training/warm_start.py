"""`init_from`: starting a run from the weights of another, which may be of another algorithm."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.config.comparison import code_name
from lightning_rl.config.placeholders import PLACEHOLDER
from lightning_rl.envs.matching import require_same_inputs
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.experience.constraints import checked_limits
from lightning_rl.networks.target import Target
from lightning_rl.policy.actors import SquashedActor
from lightning_rl.policy.loading import load_weights
from lightning_rl.policy.normalizer import Normalizer
from lightning_rl.storage.checkpoint import SECTION, each_policy, locate, read_checkpoint

Weights = dict[str, Tensor]

_ACTOR, _ENCODER, _MEMORY = "actor", "encoder", "memory"
_PARTS = {
    "policy.preprocessor": "observation statistics",
    "policy.encoder.memory": _MEMORY,
    "policy.encoder": _ENCODER,
    "policy.actor.network": _ACTOR,
    "policy.actor": "standard deviation",
    "own_critic_encoder.memory": "critic's memory",
    "own_critic_encoder": "critic's encoder",
    "reward_scaler": "reward statistics",
    "log_alpha": "temperature",
}
_NARROW = -2.0
"""The log standard deviation with which SAC explores around a policy that brought none."""


class WarmStart:
    """The checkpoint that a new run starts from.

    Attributes:
        is_foreign: Whether another algorithm or library trained it. The new actor is then built
            like its actor, and takes what fits. Otherwise every weight has to fit.
    """

    def __init__(self, source: Any, model: Algorithm, place: int = 0) -> None:
        if PLACEHOLDER.fullmatch(str(source)):
            raise InputError(
                "init_from: that run began from a model's weights in memory, which no file holds. "
                "Give a checkpoint, or --init_from null to start from the seed."
            )
        self.path, self.model = locate(source), model
        views = each_policy(read_checkpoint(self.path))
        checkpoint, self._policies = views[place], len(views)
        self.weights: Weights = checkpoint["state_dict"]
        section = checkpoint[SECTION]
        self._policy, self._settings = section["policy"], section["settings"]["model"]
        self._take_multipliers()
        self._name = code_name(self._settings["class_path"])
        self._is_offline = self._name in ("BC", "ReBRAC")
        is_other = self._name != code_name(model.settings()["class_path"])
        self.is_foreign = is_other or "converted_from" in section or "inherits" in section
        if self.is_foreign:
            model.inherit(self._policy, self.path)
        self.spec = EnvSpec.rebuild(self._policy["spec"])

    def apply(self) -> list[str]:
        """Give the built model the weights, and return what to tell the user."""
        said = self._apply()
        if len(self.model.team) != self._policies:
            raise InputError(
                f"init_from: {self.path} holds {self._policies} policies, and this run has "
                f"{len(self.model.team)}. Give it the same data.policies."
            )
        for place, teammate in enumerate(self.model.teammates, 1):
            WarmStart(self.path, teammate, place)._apply()
        return said

    def _take_multipliers(self) -> None:
        """They carry over to other limits on the same costs, and else start from 0."""
        own, saved = self.model.constraints, self._settings["init_args"].get("constraints")
        if own is None or own.limits.keys() != checked_limits(saved).keys():
            kept = {k: x for k, x in self.weights.items() if not k.startswith("constraints.")}
            self.weights = kept | (own.state_dict(prefix="constraints.") if own else {})

    def _apply(self) -> list[str]:
        model, said = self.model, []
        require_same_inputs(self.spec, model.policy.spec, "init_from", critic=not self.is_foreign)
        if self.is_foreign:
            said = self._take_what_fits()
        else:
            load_weights(model, self.weights, self.path)
        # New statistics would change what the actor sees, which alone can ruin a cloned policy.
        normalizers = [part for part in model.policy.modules() if isinstance(part, Normalizer)]
        for normalizer in normalizers if self._is_offline or model.critic_warmup else ():
            normalizer.freeze()
        if any(normalizer.is_frozen for normalizer in normalizers):
            said.append("The observation statistics stay as they are, for the whole run.")
        return said

    def _take_what_fits(self) -> list[str]:
        model, own = self.model, self.model.state_dict()
        targets = {n: m for n, m in model.named_modules() if isinstance(m, Target)}
        prefixes = tuple(f"{name}." for name in targets)
        memory, critics = model.policy.memory, model.own_critic_encoder
        if memory is not None and getattr(critics, "encoder", None) is memory.encoder:
            prefixes += ("own_critic_encoder.encoder.",)  # the policy's, under a second name
        mine, theirs = _by_part(own, prefixes), _by_part(self.weights, prefixes)
        if _ACTOR in mine and _ACTOR in theirs:
            theirs[_ACTOR] = self._with_own_head(theirs[_ACTOR], mine[_ACTOR])
        taken = [part for part in mine if _shapes(mine[part]) == _shapes(theirs.get(part, {}))]
        taken = [part for part in taken if self._means_the_same(part, taken, mine, theirs)]
        if not {_ACTOR, _ENCODER} & set(taken):
            raise InputError(
                f"init_from: the actor of the {self._name} in {self.path} does not fit that of "
                f"{type(model).__name__}, so there is nothing to start from. Both need the same "
                "model.encoder, model.memory and model.actor_network."
            )
        model.load_state_dict(own | {k: v for part in taken for k, v in theirs[part].items()})
        for target in targets.values():
            target.catch_up()
        anew = [part for part in mine if part not in taken]
        taken = [part for part in taken if part != "constraints"]
        said = f"From the {self._name} in {self.path}, the run takes: {', '.join(taken)}."
        return [said + (f" These start anew: {', '.join(anew)}." if anew else ""), *self._remarks()]

    def _means_the_same(self, part: str, fitting: list[str], *both: dict[str, Weights]) -> bool:
        """Weights of the right shape are of no use behind another layer, or another activation."""
        settings, own = self._settings["init_args"], self.model.arguments()
        reads = [_ENCODER, _MEMORY] if part == _ACTOR else [_ENCODER] if part == _MEMORY else []
        if any(name not in fitting and any(name in side for side in both) for name in reads):
            return False
        if part == _ACTOR:
            saved = (self._policy["design"].get(key) for key in ("activation", "actor_network"))
            design = self.model.policy.describe()["design"]
            built = (design[key] for key in ("activation", "actor_network"))
            return list(map(_kind, saved)) == list(map(_kind, built))
        if part in ("critic", "critics"):
            keys = ("activation", "critic_network")
            return all(_kind(settings.get(key)) == _kind(own.get(key)) for key in keys)
        # What cloning learns is the spread of its errors, which is far too little to explore with.
        return part != "standard deviation" or "log_std_init" in settings

    def _with_own_head(self, theirs: Weights, mine: Weights) -> Weights:
        """A last layer gives the mean action, and in some actors then the standard deviation."""
        found, actor = dict(theirs), self.model.policy.actor
        design, size = self._policy["design"], self.model.policy.actions.size
        had_std = design["actor"] == "squashed" or design.get("state_dependent_std")
        has_std = getattr(actor, "log_std", 0) is None
        for name in list(mine)[-2:] if bool(had_std and not design.get("sde")) != has_std else ():
            if name in theirs and theirs[name].shape[1:] == mine[name].shape[1:]:
                narrow = _NARROW * (isinstance(actor, SquashedActor) and name.endswith("bias"))
                std = torch.full_like(mine[name][size:], narrow)
                found[name] = torch.cat([theirs[name][:size], std])
        return found

    def _remarks(self) -> list[str]:
        model, saved, remarks = self.model, self._policy["design"], []
        if model.blueprint.inherited_changes:
            changes = ", ".join(
                f"{key} {value}" for key, value in model.blueprint.inherited_changes.items()
            )
            remarks.append(f"The policy keeps what it was trained with: {changes}.")
        design = model.policy.design
        clipped = saved["actor"] == "stochastic" and not saved.get("squash")
        if clipped and design.actor in ("squashed", "deterministic"):
            remarks.append(
                f"Warning: {self._name} clipped its actions, and {type(model).__name__} passes "
                "them through tanh, so they start smaller. To avoid that, `record` it and clone it."
            )
        if model.critic_count and not model.critic_warmup and not self._has_critic():
            remarks.append(
                "Warning: an untrained critic can ruin this policy in a few updates. Set "
                "model.critic_warmup, such as 20000, to train the critic first."
            )
        if design.actor == "stochastic" and design.squash and design.log_std_init > _NARROW:
            remarks.append(
                "Warning: this much noise, or a usual learning rate, can undo a good policy. For "
                "PPO, add --config finetune_ppo.yaml."
            )
        return remarks

    def _has_critic(self) -> bool:
        own = self.model.state_dict()
        names = [name for name in own if name.startswith(("critic.", "critics."))]
        return all(n in self.weights and torch.equal(own[n], self.weights[n]) for n in names)


def _by_part(weights: Weights, skipped: tuple[str, ...]) -> dict[str, Weights]:
    parts: dict[str, Weights] = defaultdict(dict)
    for key, value in weights.items():
        if not key.startswith(skipped):
            named = (part for path, part in _PARTS.items() if f"{key}.".startswith(f"{path}."))
            parts[next(named, key.partition(".")[0])][key] = value
    return dict(parts)


def _shapes(weights: Weights) -> dict[str, torch.Size]:
    return {name: x.shape for name, x in weights.items()}


def _kind(component: Any) -> str:
    """The class that a setting names. The stock perceptron goes by two names."""
    name = component.get("class_path") if isinstance(component, dict) else component
    return code_name(str(name or "MLP")).lower()
