import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from learner_tools import make_agents, make_generator, make_inputs, make_spec

from mafqi.agents.networks.normalizers import InputNormalizer, RunningMoments, ValueNormalizer

ROW_COUNT = 1000


def draw_uniform(*shape, dtype=torch.float32):
    return torch.rand(shape, generator=make_generator(), dtype=dtype)


def standardize(features, mask=None, space=None, pool_rows=False):
    """`features` has axes (row, owner, feature)."""
    _, owner_count, size = features.shape
    normalizer = InputNormalizer([space or Box(0, 1, (size,))] * owner_count, size, 10.0, pool_rows)
    mask = torch.ones(features.shape[:2], dtype=torch.bool) if mask is None else mask
    for part, part_mask in zip(features.split(500), mask.split(500), strict=True):
        normalizer.update(part, part_mask)
    return normalizer(features)


def compute_z_scores(values):
    values = values.double()
    return ((values - values.mean(0)) / values.std(0, correction=0)).float()


def test_running_moments_equal_numpys():
    rows = 1e6 + draw_uniform(300, 2, dtype=torch.float64)
    mask, moments = torch.rand(300, 2, generator=make_generator(1)) < 0.7, RunningMoments(2)
    for part, part_mask in zip(rows.split(70), mask.split(70), strict=True):
        moments.update(part, part_mask)
    expected = np.ma.array(rows.numpy(), mask=~mask.numpy())
    assert moments.mean.numpy() == pytest.approx(expected.mean(0).data, abs=1e-8)
    assert moments.compute_std().numpy() == pytest.approx(expected.std(0).data, rel=1e-6)


def test_inputs_are_standardized_constants_ignored_and_rare_features_bounded():
    features = torch.stack([1000 + 50 * draw_uniform(4000), torch.full([4000], 7.0), torch.zeros(4000)], 1)
    features[3000, 2] = 1
    usual, constant, rare = standardize(features[:, None])[:, 0].T
    assert (usual.mean().item(), usual.std().item()) == pytest.approx((0, 1), abs=1e-3)
    assert not constant.any()
    assert rare.max().item() == pytest.approx(8, abs=0.01)


@pytest.mark.parametrize(
    ("offset", "scale", "dtype"),
    [([0.0, 1000.0], [1e-3, 1e3], torch.float32), ([1e9, -1e12], [1.0, 1.0], torch.float64)],
    ids=["units", "float64 offsets"],
)
def test_each_agent_is_standardized_in_its_own_units(offset, scale, dtype):
    values = draw_uniform(ROW_COUNT, 2, 1, dtype=dtype)
    result = standardize(torch.tensor(offset, dtype=dtype)[:, None] + torch.tensor(scale)[:, None] * values)
    torch.testing.assert_close(result, compute_z_scores(values), atol=2e-3, rtol=0)


@pytest.mark.parametrize("period", [2, 10, 500])
def test_a_sentinel_does_not_compress_the_other_values(period):
    values, is_sentinel = draw_uniform(ROW_COUNT, 1, 1), torch.arange(ROW_COUNT) % period == 1
    result = standardize(values.masked_fill(is_sentinel[:, None, None], -9999))
    torch.testing.assert_close(
        result[~is_sentinel], compute_z_scores(values[~is_sentinel]), atol=1e-3, rtol=0
    )
    assert (result[is_sentinel] == -10).all()


def test_a_sentinel_does_not_compress_a_binary_feature():
    bits, is_sentinel = draw_uniform(ROW_COUNT, 1, 1).round(), torch.arange(ROW_COUNT) % 10 == 1
    result = standardize(bits.masked_fill(is_sentinel[:, None, None], -9999))
    torch.testing.assert_close(result[~is_sentinel], compute_z_scores(bits[~is_sentinel]), atol=1e-3, rtol=0)


def test_absent_agents_and_invalid_steps_do_not_enter_the_statistics():
    spec = make_spec(has_dynamic_agents=True)
    agents, values = make_agents(spec, share=True), 3 + draw_uniform(ROW_COUNT, 1, 3, 2)
    valid_mask, is_present = (
        torch.arange(ROW_COUNT)[:, None] >= 200,
        torch.ones(ROW_COUNT, 1, 3, dtype=torch.bool),
    )
    is_present[:600, :, 1] = False
    observations = values * (is_present & valid_mask[..., None])[..., None]
    agents.update_normalizer(make_inputs(spec, observations, is_present), valid_mask)
    result = agents.normalizer(observations)
    for agent, start in enumerate([200, 600, 200]):
        torch.testing.assert_close(
            result[start:, 0, agent], compute_z_scores(values[start:, 0, agent]), atol=1e-3, rtol=0
        )


def test_an_id_feature_still_distinguishes_the_agents():
    ids = torch.tensor([100.0, 200.0, 300.0]).expand(ROW_COUNT, 3)[..., None]
    assert standardize(ids)[0].flatten().tolist() == pytest.approx([-0.5, 0, 0.5])


def test_a_bounded_image_is_scaled_alike_at_every_pixel():
    space = Box(0, 255, (16, 16, 1), np.uint8)
    images = (256 * draw_uniform(20, 1, 256)).to(torch.uint8)
    torch.testing.assert_close(standardize(images, space=space), images / 255)


def test_pooled_rows_share_their_statistics():
    rows = draw_uniform(ROW_COUNT, 3, 2) + torch.arange(3)[:, None]
    result = standardize(rows.view(-1, 1, 6), space=Box(0, 3, (3, 2)), pool_rows=True)
    torch.testing.assert_close(result.view(-1, 2), compute_z_scores(rows.view(-1, 2)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
def test_the_value_scale_is_the_deviation_of_a_discounted_sum(unit):
    reward, normalizer = unit * torch.tensor([1.0, 3.0]).repeat(50), ValueNormalizer()
    normalizer.update(reward + 5 * unit, reward, torch.full([100], 0.6), rate=0.1)
    values = normalizer.denormalize(torch.tensor([0.0, 1.0])) / unit
    assert values.tolist() == pytest.approx([7, 7 + 1 / 0.8], rel=1e-4)


@pytest.mark.parametrize(("bonus", "is_reported"), [(15, False), (1000, True)])
def test_a_rare_reward_is_reported_only_if_the_loss_discounts_it(bonus, is_reported):
    # The scale is 0.5 / sqrt(1 - 0.99^2) = 3.5, so the loss is squared up to an error of 35.
    reward, normalizer = torch.arange(1000.0) % 2, ValueNormalizer(outlier_threshold=10)
    reward[0] = bonus
    normalizer.update(reward, reward, torch.full((1000,), 0.99), 1.0)
    assert normalizer.has_outliers == is_reported
