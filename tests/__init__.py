import gc

# Every process of the tests imports this first. Their imports and traces make millions of objects that stay alive, and
# at the default threshold of 700 the collector takes a sixth of the time.
gc.set_threshold(50_000)
