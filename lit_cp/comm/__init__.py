"""Collectives: one packed exchange, its differentiable forms, and the check that ranks agree."""
