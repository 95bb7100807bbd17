"""Give a sharded model its weights, from files or fresh, without the whole model on any rank; and write them back."""
