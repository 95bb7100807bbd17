"""A script with one fault in each function, on the line that is marked. With `ordered`, each is put right.

It ends through `sys.exit(0)`, which must not hide the faults.
"""

import sys
import traceback

import torch
import torch.distributed as dist


def mixed_devices(ordered):
    x, y = torch.ones(4, device="cuda"), torch.ones(4, device="cuda" if ordered else "cpu")
    try:
        x + y  # fault: mixed_devices
    except RuntimeError as error:
        print(f"{error} at planted.py:{traceback.extract_tb(error.__traceback__)[0].lineno}")


def read_before_write(ordered):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    if ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()  # fault: read_before_write
    side.synchronize()


def write_before_read(ordered):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x[:2].sum()
    x[2 if ordered else 1 :].zero_()  # fault: write_before_read
    side.synchronize()


def early_free(ordered):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if ordered:
        x.record_stream(side)
    del x  # fault: early_free
    torch.zeros(4, device="cuda")


def reuse_before_wait(ordered):
    """Ordered, this is what FSDP does with its gradients."""
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(4, device="cuda")
    torch.cuda.current_stream().wait_stream(side)
    x.sum()
    del x  # fault: reuse_before_wait
    if ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.zeros(4, device="cuda")


def upload_before_download(ordered):
    on_host, side = torch.empty(4, pin_memory=True), torch.cuda.Stream()
    on_host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    if ordered:
        side.wait_event(torch.cuda.current_stream().record_event())
    with torch.cuda.stream(side):
        on_host.to("cuda", non_blocking=True)  # fault: upload_before_download


def collective_without_wait(ordered):
    x = torch.ones(4, device="cuda")
    work = dist.all_reduce(x, async_op=True)
    if ordered:
        work.wait()
    x.sum()  # fault: collective_without_wait
    work.wait()


def race_in_backward(ordered):
    def on_another_stream(gradient):
        side = torch.cuda.Stream()
        if ordered:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            gradient.sum()  # fault: race_in_backward
        side.synchronize()

    x = torch.ones(4, device="cuda", requires_grad=True)
    x.register_hook(on_another_stream)
    x.square().sum().backward()


if __name__ == "__main__":
    dist.init_process_group("nccl")
    for plant in (
        mixed_devices,
        read_before_write,
        write_before_read,
        early_free,
        reuse_before_wait,
        upload_before_download,
        collective_without_wait,
        race_in_backward,
    ):
        plant(sys.argv[1] == "ordered")
    print("reached the end")
    sys.exit(0)
