"""Defines the encoders, the heads and the n-gram model, and saves and opens trained models."""
