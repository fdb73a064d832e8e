"""Rewards score what a model wrote: built-in ones, Python functions and reward models."""

from nemo_lite.rewards.groups import Environment, Group, RewardFailed, Scores
from nemo_lite.rewards.scoring import Rewards

__all__ = ["Environment", "Group", "RewardFailed", "Rewards", "Scores"]
