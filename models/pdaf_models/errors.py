"""Errors of the computation layer."""


class ModelInputError(ValueError):
    """An image, an argument or a model file is invalid."""
