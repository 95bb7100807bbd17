"""Process groups, collectives and their differentiable forms, and the checks that keep ranks in step."""
