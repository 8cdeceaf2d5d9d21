"""Regenerate the images in docs/games.md: python docs/images/make_gallery.py"""

from pathlib import Path

from PIL import Image

from mafqi.envs import GAMES, LADDER, GameEnv

# Games with the same instance have the same landscapes, so each image uses a different instance.
for instance, game_id in enumerate(GAMES):
    env = GameEnv(game_id, "rgb_array", instance=instance)
    env.reset(seed=1)
    for _ in range(2 if game_id in LADDER else 1):
        actions = env.game.optimal_actions(env.state().reshape(1, env.game.n_agents, -1))[0]
        env.step(dict(zip(env.agents, actions, strict=True)))
    image = Image.fromarray(env.render()).quantize(96, Image.Quantize.MAXCOVERAGE)
    image.save(Path(__file__).with_name(f"{game_id}.png"), optimize=True)
