"""Many runs from one command, on this machine or on a Ray cluster. Only the workers import torch."""
