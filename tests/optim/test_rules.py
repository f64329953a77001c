import pytest
import torch
from torch.optim import SGD, Adam, AdamW, RAdam, RMSprop

from lightning_rl import InputError
from lightning_rl.optim.optimizer_rules import LossScale, make_rules
from lightning_rl.optim.schedules import Schedule
from lightning_rl.optim.step import GradientStep


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Adam, {}),
        (Adam, {"weight_decay": 0.1, "amsgrad": True, "betas": (0.0, 0.5), "eps": 0.1}),
        (AdamW, {"weight_decay": 0.1}),
        (RAdam, {}),
        (RAdam, {"weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 0.1}),
        (RMSprop, {}),
        (RMSprop, {"centered": True, "momentum": 0.9, "alpha": 0.95, "weight_decay": 0.1}),
    ],
)
def test_a_rule_equals_torchs_optimizer(kind, settings):
    torch.manual_seed(0)
    weights = [torch.ones(5, requires_grad=True) for _ in range(2)]
    stock, ours = (kind([weight], lr=0.1, **settings) for weight in weights)
    (rule,) = make_rules(ours)
    for gradient in torch.randn(20, 5):
        weights[0].grad = gradient
        stock.step()
        with torch.no_grad():
            rule.apply([gradient])
    torch.testing.assert_close(weights[1], weights[0])
    torch.testing.assert_close(ours.state_dict()["state"], stock.state_dict()["state"])


def test_the_loss_scale_halves_at_an_overflow_and_doubles_after_its_interval():
    scaler = torch.amp.GradScaler("cpu", 8.0, growth_interval=2)
    scale, seen = LossScale(scaler, torch.device("cpu")), []
    for finite in (True, False, True, True, True, True):
        scale.update(torch.tensor(finite))
        seen.append(scaler.get_scale())
    assert seen == [8, 4, 4, 8, 8, 16]


@pytest.mark.parametrize("scale", [1.0, 1024.0])
@pytest.mark.parametrize(
    ("max_norm", "max_value", "expected"),
    [(None, None, [3, 4]), (1, None, [0.6, 0.8]), (10, None, [3, 4]), (None, 3.5, [3, 3.5])],
)
def test_clipping_applies_to_the_unscaled_gradient(max_norm, max_value, expected, scale):
    weight = torch.zeros(2, requires_grad=True)

    def backward(loss, inputs):
        (loss * scale).backward(inputs=inputs)

    optimizer = SGD([weight], lr=1 / scale)
    scaler = torch.amp.GradScaler("cpu", scale)
    step = GradientStep(optimizer, max_norm, max_value, 1, backward, optimizer.step, scaler)
    assert step(-weight @ torch.tensor([3.0, 4.0])) == 5
    assert weight.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("setting", "values"),
    [
        (0.5, [0.5] * 4),
        ({"kind": "linear", "start": 1, "end": 0}, [1, 0.75, 0.5, 0]),
        ({"kind": "exponential", "start": 16, "end": 1}, [16, 8, 4, 1]),
        ({"kind": "cosine", "start": 1, "end": 0}, [1, (1 + 0.5**0.5) / 2, 0.5, 0]),
        ({"start": 1, "end": 0, "steps": 200, "every": 40}, [1, 1, 0.8, 0]),
    ],
)
def test_schedules(setting, values):
    schedule = Schedule("x", setting)
    schedule.horizon = 100
    assert [schedule.at(step) for step in (0, 25, 50, 500)] == pytest.approx(values)


def test_an_exponential_schedule_cannot_reach_zero():
    with pytest.raises(InputError, match="x: an exponential schedule needs start and end above 0"):
        Schedule("x", {"kind": "exponential", "start": 1, "end": 0})


def test_the_moments_of_a_dead_unit_reach_zero_instead_of_staying_subnormal():
    weight = torch.ones(1)
    (rule,) = make_rules(Adam([weight], betas=(0.7, 0.8)))
    for step in range(500):
        rule.apply([torch.tensor([float(step == 0)])])
    assert rule.states[0]["exp_avg"] == rule.states[0]["exp_avg_sq"] == 0


@pytest.mark.parametrize("eager_from", [None, 700])
def test_centered_rmsprop_equals_torchs_while_a_tiny_gradient_fades(eager_from):
    weights = [torch.zeros(1) for _ in range(2)]
    stock, ours = (RMSprop([w], lr=0.1, alpha=0.95, eps=0.01, centered=True) for w in weights)
    (rule,) = make_rules(ours)
    for step in range(1000):
        weights[0].grad = weights[1].grad = torch.tensor([1e-8 if step in (0, 900) else 0.0])
        stock.step()
        if eager_from and step >= eager_from:  # a resume may hand the state to the stock optimizer
            ours.step()
        else:
            rule.apply([weights[1].grad])
    torch.testing.assert_close(weights[1], weights[0], rtol=1e-6, atol=0)
