"""Causal language-model training from files to an exported model: what `lit-cp fit`, `eval` and `export` run.

    data/          from files to packed batches: `TextData`
    pretrained.py  configs, models, LoRA and tokenizers, by hub id or folder
    base.py        the LightningModule's model, with the optimizer and schedule of optimizers.py and schedules.py
    module.py      its training and validation steps: `CausalLM`
    meter.py       each step's loss, speed and memory, which metrics.py writes and plots
    export/        from a checkpoint to a folder for `from_pretrained`

The strategy depends on none of this, and works as well with a module and data of your own.
"""
