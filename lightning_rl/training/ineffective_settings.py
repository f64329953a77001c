"""Settings that a run accepts although, beside its other settings, they have no effect."""

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.rollout_rows import RolloutRows
from lightning_rl.config.arguments import default_arguments
from lightning_rl.config.plain_values import plain
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.envs.backends.restoring import saves_itself
from lightning_rl.networks.target import Target
from lightning_rl.optim.optimizers import ROLE

Rule = tuple[str, object, str]
"""The names of settings, whether they have no effect in this run, and why."""


def unused_settings(model: Algorithm, data: EnvDataModule) -> list[str]:
    """A warning for each setting that differs from its default and has no effect on training."""
    warnings = []
    for section, owner, rules in (
        ("model", model, _model_rules(model, data)),
        ("data", data, _data_rules(model, data)),
    ):
        values, defaults = owner.arguments(), plain(default_arguments(type(owner)))
        warnings += [
            f"Warning: {section}.{name} has no effect on this run, because {reason}."
            for names, applies, reason in rules
            for name in names.split()
            if applies and values.get(name) != defaults.get(name)
        ]
    warnings += [
        f"Warning: trainer.{name} has no effect on this run, because it has no training episodes."
        for name in ("stop_reward", "max_episodes")
        if data.envs is None and getattr(model.trainer, name) is not None
    ]
    return warnings + [
        f"Warning: the {type(config.scheduler).__name__} from configure_optimizers has no effect "
        "unless your own code steps it. Give model.learning_rate a schedule instead, such as "
        "{start: 3e-4, end: 0}."
        for config in model.trainer.lr_scheduler_configs
    ]


def _model_rules(model: Algorithm, data: EnvDataModule) -> list[Rule]:
    rows = model.steps_per_rollout * (data.envs.count if data.envs else 1)
    batch_size, given, rate = (
        model.batch_size or rows,
        model.arguments(),
        model.optimizer_factory.rate,
    )
    groups = model.updater.groups()
    followed = [rate(g[ROLE]) for g in groups if g.get(ROLE) in ("actor", "critic")]
    networks = [model.policy.design.network, *[model.critic_choice] * model.critic_count]
    return [
        (
            "target_entropy",
            not isinstance(given.get("ent_coef"), str | None),
            "model.ent_coef is a number. Set that to auto to learn the temperature",
        ),
        (
            "activation",
            not any(network.known_widths() for network in networks),
            "no bundled network has a hidden layer, and convolutions always use ReLU",
        ),
        (
            "net_arch",
            all(network.ignores_widths() for network in networks),
            "the networks that replace the perceptrons have their own widths",
        ),
        (
            "share_encoder",
            not any(True for _ in model.critic_encoder.parameters()),
            "the encoder has no weights",
        ),
        (
            "target_noise_clip",
            given.get("target_policy_noise") == 0,
            "model.target_policy_noise is 0",
        ),
        (
            "target_policy_noise",
            given.get("target_noise_clip") == 0 and given.get("target_policy_noise"),
            "model.target_noise_clip is 0",
        ),
        (
            "tau",
            not any(isinstance(module, Target) for module in model.modules()),
            f"{type(model).__name__} has no target network",
        ),
        (
            "value_loss",
            max(model.critic_outputs, model.policy.design.quantiles) > 1,
            f"{type(model).__name__} learns a distribution, with a loss of its own",
        ),
        (
            "gamma value_loss",
            not model.needs_rewards,
            "cloning learns no values",
        ),
        (
            "sequence_length burn_in previous_action memory_bypass share_memory",
            model.policy.memory is None,
            "model.memory is not set",
        ),
        (
            "burn_in",
            model.policy.memory is not None and isinstance(model.feed, RolloutRows),
            "a rollout's sequences start from the states that the memory had",
        ),
        ("lstm_hidden_size n_lstm_layers", given.get("memory"), "model.memory replaces the LSTM"),
        ("image_features", not model.policy.preprocessor.images, "the observations hold no image"),
        (
            "sde_sample_freq",
            model.sde_noise is None and given.get("sde_sample_freq") != -1,
            "model.use_sde is off",
        ),
        (
            "log_std_init",
            model.sde_noise is None and "target_entropy" in given,
            "model.use_sde is off",
        ),
        (
            "use_sde",
            model.sde_noise and model.sde_noise.period == -1 and model.steps_per_rollout == 1,
            "its noise is drawn anew for each step. Set model.sde_sample_freq, such as 16",
        ),
        ("max_noise_steps", model.sde_noise, "model.use_sde holds the noise instead"),
        ("normalize_advantage", batch_size == 1, "a minibatch holds one step"),
        (
            "clip_range clip_range_vf target_kl",
            model.n_epochs == 1 and batch_size >= rows,
            "each rollout gets one update. Raise model.n_epochs, or lower model.batch_size",
        ),
        *(
            (
                name,
                rate(role).start != rate(role).end and rate(role) not in followed,
                "only an optimizer from self.make_optimizer() follows its schedule",
            )
            for name, role in (("learning_rate", "actor"), ("critic_learning_rate", "critic"))
        ),
    ]


def _data_rules(model: Algorithm, data: EnvDataModule) -> list[Rule]:
    envs, spec = data.envs, model.policy.spec
    return [
        (
            "normalize_obs",
            data.normalize_obs and not spec.has_vectors,
            "the observations hold only images or categories. Images take data.normalize_images",
        ),
        (
            "normalize_images",
            not model.policy.preprocessor.images,
            "the observations hold no image. Vectors take data.normalize_obs",
        ),
        (
            "eval_env eval_env_kwargs eval_scenarios eval_seed eval_deterministic eval_max_steps",
            data.eval_envs is None,
            "evaluation is off",
        ),
        (
            "eval_deterministic",
            data.eval_envs is not None and model.policy.design.actor == "deterministic",
            f"the policy of {type(model).__name__} is deterministic",
        ),
        (
            "vectorization num_workers step_timeout",
            envs
            and envs.came_as_vector
            and data.workers
            and not (data.env_config.is_native and data.eval_envs),
            "the environment is a VectorEnv, which steps its own members",
        ),
        (
            "normalize_reward",
            model.reward_scaler is not None and not spec.normalize_reward,
            f"{type(model).__name__} always scales rewards",
        ),
        (
            "num_envs curriculum resume_env",
            envs is None,
            f"{type(model).__name__} collects nothing",
        ),
        (
            "normalize_reward",
            data.normalize_reward and not model.needs_rewards,
            "cloning reads no rewards",
        ),
        (
            "central_critic actor_only",
            not model.critic_count,
            f"{type(model).__name__} has no separate critic",
        ),
        ("log_info", data.env_config.is_native, "data.atari.native passes no info on"),
        (
            "resume_env",
            data.resume_env == "replay" and envs and saves_itself(envs.first.unwrapped),
            "the environment is restored through its own state_dict()",
        ),
    ]
