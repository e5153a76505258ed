"""Offers training and prediction as a scikit-learn classifier, on lists, arrays and DataFrames."""
