"""Who owns which tokens and heads, and what each rank fetches and computes. Pure Python."""
