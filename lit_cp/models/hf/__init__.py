"""Everything that knows about transformers. Imported only for a module that holds one of its models."""
