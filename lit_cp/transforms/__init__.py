"""The anatomy of a model, and what is applied to it. Nothing here knows a library of models."""
