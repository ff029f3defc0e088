"""Implements reinforcement learning with groups of replies, as in GRPO (Shao et al., 2024, arXiv:2402.03300).

A rollout samples a group of replies for each prompt, and rewards them. The groups whose rewards differ are
the experience on which the next steps train. Each family of models has a `Policy`, which samples and scores
its replies. docs/reinforcement.md describes the methods.
"""
