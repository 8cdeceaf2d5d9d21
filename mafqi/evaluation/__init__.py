"""Loading a trained policy, and scoring it."""
