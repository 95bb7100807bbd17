"""Context parallelism for Hugging Face models. Imported only for a module that holds one.

adapter.py                      the `ModelAdapter` through which `parallelize` uses the rest
describe.py, describe_head.py   infer the model spec
verify*.py                      the model check, on probe_model.py and thread_group.py
shard.py                        apply the wrappers below, in order
backbone.py                     shard the inputs and gather the outputs, with inputs.py, packing.py and passes.py
attention.py, masks.py          attention, through transformers' attention and mask interfaces
mixers.py                       scans and convolutions, with ssm_patches.py and scan_kernels.py
head.py, aux_loss.py            the loss without full logits, and the experts' load-balancing loss
experts.py, vision_encoder.py   expert parallelism, and images across the context ranks
"""
