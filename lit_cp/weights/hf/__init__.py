"""Read the weights of Hugging Face models and peft's adapters by shards."""
