"""The scikit-learn interface: validation, signs and ordering."""
