"""The Trainer and Fabric strategies."""
