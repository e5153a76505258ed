"""Defines what is learned: the recipes, the objectives and the training jobs that combine them."""
