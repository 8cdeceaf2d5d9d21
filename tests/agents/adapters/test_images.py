"""Very large images are stored, and read by the policy, as their block means."""

import numpy as np
import tiny_envs as tiny
from gymnasium.spaces import Box, Dict

import mafqi
from mafqi.agents.adapters.images import downscale_space


def test_block_means_by_hand():
    space = downscale_space(
        Dict(small=Box(0, 255, (84, 84, 3), np.uint8), large=Box(0, 255, (144, 96, 2), np.uint8))
    )
    assert (space["small"].shape, space["large"].shape) == ((84, 84, 3), (48, 48, 2))
    image = np.zeros((144, 96, 2), np.uint8)
    image[3:6, 4, 1] = 200  # half of a block of 3 x 2
    downscaled = space["large"].downscale(image)
    assert (downscaled[1, 2, 1], np.count_nonzero(downscaled)) == (100, 1)


class BrightSide(tiny.CopyBit):
    def observation_space(self, agent):
        return Box(0, 255, (200, 32, 3), np.uint8)

    def get_observation(self, agent):
        image = np.zeros((200, 32, 3), np.uint8)
        image[100 * self.bit :][:100] = 255
        return image


def test_a_policy_learned_on_downscaled_images_acts_on_whole_ones():
    run = mafqi.train(BrightSide, steps=200, batch_size=16, gradient_steps=4, quiet=True)
    assert (run.config.network, run.config.downscale_images) == ("cnn", True)
    policy = mafqi.load(run.path)
    assert policy.spec.observation_size == 40 * 32 * 3
    assert {sum(tiny.play_episode(BrightSide(), policy, seed)) for seed in range(6)} == {1}
    assert mafqi.evaluate(run.path, env=BrightSide, episodes=4)["return_mean"] == 1
