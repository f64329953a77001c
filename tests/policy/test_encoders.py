import gymnasium as gym
import numpy as np
import pytest
import torch

from lightning_rl import InputError, load_policy
from tests.runs import small, train
from tests.toys import Noise

IMAGES = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
CHOICES = gym.spaces.Discrete(3)


def on(space, actions=CHOICES):
    return {"env_kwargs": {"observation_space": space, "action_space": actions}}


@pytest.mark.parametrize(
    ("convolutions", "features"),
    [
        (None, 64 * 7 * 7),  # Mnih et al. (2015)
        ([[16, 8, 4], [32, 4, 2]], 32 * 9 * 9),  # Mnih et al. (2013)
        ([[2, 86, 1, 2]], 2 * 3 * 3),  # 84 + 2 * 2 - 86 + 1 on each side
    ],
)
def test_chosen_convolutions_are_trained_and_travel_in_the_checkpoint(convolutions, features):
    model = small("DQN", convolutions=convolutions)
    policy = load_policy(train(model, Noise, 24, on(IMAGES)).run_dir / "last.ckpt")
    images = torch.rand(2, 4, 84, 84)
    assert policy.encoder(images).shape == (2, features)
    assert torch.equal(policy.encoder(images), model.policy.encoder(images))


@pytest.mark.parametrize(
    ("settings", "space", "message"),
    [
        ({"convolutions": []}, IMAGES, "for each layer"),
        ({"convolutions": [16, 8, 4]}, IMAGES, "for each layer"),
        ({"convolutions": [[16, 8]]}, IMAGES, "for each layer"),
        ({"convolutions": [[16, 8, 0]]}, IMAGES, "got 0"),
        ({"convolutions": [[16, 8, 4, -1]]}, IMAGES, "got -1"),
        (
            {"convolutions": [[4, 8, 4], [4, 21, 1]]},
            IMAGES,
            "layer 2 .* 21, but its input is 20x20",
        ),
        ({"convolutions": [[4, 3, 1]]}, gym.spaces.Box(0, 1, (3,)), "no image"),
        ({"convolutions": [[4, 3, 1]], "encoder": "torch.nn.Identity"}, IMAGES, "only one"),
    ],
)
def test_convolutions_that_cannot_be_built_are_refused(settings, space, message):
    with pytest.raises(InputError, match=f"model.convolutions: .*{message}"):
        train(small("DQN", **settings), Noise, 24, on(space))
