"""Ape-X DQN on CartPole, in NumPy.

The modules `actor` and `learner` are programs. They meet only through the server at REPLAY_ADDRESS,
which serves the tables in tables.toml.
"""

from replay_client import Transitions

ENVIRONMENT = "CartPole-v1"
EXPERIENCE, EPISODES, STATES = "experience", "episodes", "states"
VIEW = Transitions(n_step=3, gamma=0.99)
