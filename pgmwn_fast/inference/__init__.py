"""Turns texts into answers with a trained model, and calibrates, scores and exports those answers."""
