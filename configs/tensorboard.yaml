# Add after another config to log to TensorBoard as well as metrics.csv. Needs `pip install tensorboard`.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: runs
      name: tensorboard
