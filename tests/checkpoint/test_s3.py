"""Through s3fs, against a server on loopback: "not there", "not allowed" and "try again" are three answers."""

import csv
import json
import time
from functools import partial
from itertools import count, cycle
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

from lit_cp.checkpoint import finding, folder, remote, streams, writing
from lit_cp.checkpoint.location import Location
from lit_cp.checkpoint.safe_reader import Reader
from lit_cp.finetune.export import export
from lit_cp.finetune.metrics import MetricsFile
from lit_cp.finetune.module import CausalLM
from tests import ranks, s3
from tests.checkpoint.saved import one_rank, read, save, steps_in
from tests.cli.commands import fit_on_this_rank
from tests.strategy.test_resume import train

pytestmark = pytest.mark.slow

FORMS = pytest.mark.parametrize("sharded", [True, False], ids=["shards", "one file"])
QUICK = [
    "--model.overrides={attention_dropout: 0.1, num_hidden_layers: 1, hidden_size: 256}",
    "--data.seq_len=32",
    f"--data.path={Path(__file__).parents[1]}/format1/chats.jsonl",
    "--data.val_fraction=0",
    "--data.accept=cut_long",
    "--trainer.strategy.check_model=false",
    "--trainer.enable_progress_bar=false",
    "--checkpoint.every_n_train_steps=1",
    "--ckpt_path=last",
]
same = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(scope="module")
def _server():
    with s3.Server() as server:
        yield server


@pytest.fixture
def server(_server):
    """With a new bucket, in which `server.run` is a run's URL."""
    _server.fail, _server.prefix, _server.requests = lambda request: None, None, []
    _server.bucket = _server.new_bucket()
    _server.run = f"s3://{_server.bucket}/team/run"
    with s3.client(_server.endpoint):
        yield _server


@pytest.fixture
def rank():
    with one_rank():
        yield


def from_request(number, status, times=None):
    """Fail the request with this number and, unless `times` limits them, all that follow."""
    seen = count()
    return lambda request: status if 0 <= next(seen) - number < (times or 10**9) else None


def on_a_rank(endpoint, function, *arguments):
    with s3.client(endpoint):
        return function(*arguments)


def fit(server, root, *arguments, size=2):
    arguments = [*QUICK, *arguments, f"--trainer.default_root_dir={root}"]
    return ranks.run(size, on_a_rank, server.endpoint, fit_on_this_rank, arguments)


def weights(source, out):
    export(source, out)
    return load_file(out / "model.safetensors")


def fit_with_lightnings_logger(root):
    with pytest.raises(OSError, match="no bucket 'mistyped'"):
        train(root, logger=CSVLogger(root))


def test_a_mistyped_bucket_is_named_and_not_created(server, tmp_path):
    for _, status in fit(server, "s3://mistyped/run", "--trainer.max_steps=1"):
        assert "no bucket 'mistyped'" in status
    ranks.run(2, on_a_rank, server.endpoint, fit_with_lightnings_logger, "s3://mistyped/run")
    with pytest.raises(OSError, match="no bucket 'mistyped'"):
        export("s3://mistyped/run", tmp_path)
    with one_rank(), pytest.raises(OSError, match="bucket does not exist"):
        save("s3://mistyped/a.ckpt", 1)
    assert server.call("HEAD", "mistyped").status_code == 404


@FORMS
def test_keys_for_one_prefix_and_a_failing_server_give_an_undisturbed_runs_results(server, tmp_path, sharded):
    form = [f"--trainer.strategy.save_distributed_checkpoint={sharded}".lower(), "--model.decay_fraction=0"]
    assert [status for _, status in fit(server, tmp_path / "calm", *form, "--trainer.max_steps=3")] == [0, 0]
    server.prefix = "team/run/"
    statuses = cycle([None] * 4 + [500] + [None] * 5 + [503] + [None] * 29 + [s3.HANG_UP])
    server.fail = lambda request: next(statuses)
    form += ["--checkpoint.save_top_k=1"]  # so that checkpoints are removed too
    assert [status for _, status in fit(server, server.run, *form, "--trainer.max_steps=2")] == [0, 0]
    (printed, status), _ = fit(server, server.run, *form, "--trainer.max_steps=3")
    assert status == 0 and "resuming at step 2" in printed
    same(weights(server.run, tmp_path / "a"), weights(tmp_path / "calm", tmp_path / "b"))
    losses = [[row["train_loss"] for row in MetricsFile(run).rows()] for run in (server.run, tmp_path / "calm")]
    assert losses[0] == losses[1]
    assert not [request for request in server.requests if request.method == "PUT" and not request.key]
    left = {key.split("/")[3] for key in server.keys(server.bucket) if "/checkpoints/" in key}
    # A lease is given up with one try, which a failure may hit. It then runs out by itself.
    assert left - {".lit_cp.lock"} == {"epoch=0-step=3.ckpt", "last.ckpt"}


@FORMS
@pytest.mark.parametrize(("status", "words"), [(403, "not allowed"), (500, "Try again"), (503, "Try again")])
@pytest.mark.filterwarnings("error:.*damaged")
def test_no_failure_while_looking_is_taken_for_damage_or_for_an_empty_folder(server, rank, sharded, status, words):
    for step in (1, 2):
        save(f"{server.run}/{step}.ckpt", step, sharded)
    server.requests = []
    assert read(finding.newest([Location.of(server.run)])) == {2}
    for number in range(len(server.requests)):
        server.fail = from_request(number, status, times=1 if status == 503 else None)
        try:
            with mock.patch.object(remote, "PATIENCE", 5 * (status == 503)):
                assert read(finding.newest([Location.of(server.run)])) == {2} and status == 503
        except OSError as error:
            assert status != 503 and words in str(error) and "damaged" not in str(error), number


def test_a_refusal_while_looking_stops_the_job_on_every_rank(server):
    fit(server, server.run, "--trainer.max_steps=1")
    before = server.keys(server.bucket)
    server.fail = lambda request: 403 if request.method == "LIST" and "checkpoints" in request.key else None
    for _, status in fit(server, server.run, "--trainer.max_steps=2"):
        assert "not allowed" in status
    assert server.keys(server.bucket) == before


@FORMS
@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.filterwarnings("ignore:.*still takes space")
def test_a_failure_at_any_request_of_a_save_leaves_a_whole_checkpoint(server, rank, sharded, status):
    """A 500 that passes is not noticed. After a 403 that lasts, the save has either happened or been reported."""
    path = f"{server.run}/last.ckpt"
    save(path, 0, sharded)
    server.requests = []
    save(path, 1, sharded)
    for number in range(len(server.requests)):
        before = finding.at(Location.of(path)).step
        server.fail = from_request(number, status, times=2 if status == 500 else None)
        try:
            save(path, before + 1, sharded)
            allowed = [{before + 1}]
        except OSError as error:
            assert status == 403 and "not allowed" in str(error)
            allowed = [{before}, {before + 1}]
        server.fail = lambda request: None
        assert read(finding.at(Location.of(path))) in allowed
    save(path, 99, sharded)
    assert len(server.keys(server.bucket)) == (4 if sharded else 1)


def test_an_upload_in_parts_starts_again_and_leaves_no_parts_behind(server, rank, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.default_block_size", 5 * 2**20)
    fail = from_request(1, 500, times=1)
    server.fail = lambda request: fail(request) if request.method == "PUT" and ".distcp" in request.key else None
    save(f"{server.run}/a.ckpt", 1, size=2**20 + 2**19)
    assert read(finding.at(Location.of(f"{server.run}/a.ckpt"))) == {1}
    assert sum(request.method == "POST" for request in server.requests) == 3  # begun twice, and completed once
    assert "<Upload>" not in server.call("GET", f"{server.bucket}?uploads").text


def test_the_remains_of_a_first_save_that_was_killed_do_not_take_its_name(server, rank):
    path = Location.of(f"{server.run}/last.ckpt")
    with mock.patch.object(writing, "_commit", side_effect=SystemExit), pytest.raises(SystemExit):
        save(path.url, 1)
    assert path.exists() and not finding.is_taken(path) and finding.newest([path.parent]) is None


@FORMS
def test_export_and_load_from_checkpoint_fetch_little_more_than_the_weights(server, tmp_path, sharded):
    form = f"--trainer.strategy.save_distributed_checkpoint={sharded}".lower()
    # A tied weight is fetched under each of its names, and exported under one.
    model = "--model.overrides={num_hidden_layers: 1, hidden_size: 512, tie_word_embeddings: false}"
    fit(server, server.run, form, model, "--trainer.max_steps=1")
    for get in (
        lambda: weights(server.run, tmp_path / "out"),
        lambda: CausalLM.load_from_checkpoint(f"{server.run}/checkpoints/last.ckpt").state_dict(),
    ):
        server.sent = 0
        needed = sum(x.nbytes for x in get().values())
        assert needed <= server.sent < 1.1 * needed


@FORMS
def test_damaged_weights_are_found_though_only_they_are_fetched(server, rank, sharded):
    for step in (1, 2):
        save(f"{server.run}/{step}.ckpt", step, sharded)
    (key,) = (key for key in server.keys(server.bucket) if "2.ckpt" in key and key.endswith((".distcp", ".ckpt")))
    two, three = (torch.full([9], value).numpy().tobytes() for value in (2.0, 3.0))
    server.call(
        "PUT", f"{server.bucket}/{key}", server.call("GET", f"{server.bucket}/{key}").data.replace(two, three, 1)
    )
    with pytest.warns(UserWarning, match=r"2.ckpt is damaged"):
        assert finding.fetch(Location.of(server.run), read, or_newest_under=True)[1] == {1}
    with pytest.raises(OSError, match=r"2.ckpt is damaged"):
        finding.fetch(Location.of(f"{server.run}/2.ckpt"), read)


@pytest.mark.parametrize("has_piece_checksums", [True, False], ids=["this release", "an earlier one"])
def test_another_steps_shard_file_is_found(server, rank, has_piece_checksums):
    """As after a copy that was cut short. The file is sound in itself, and has the right size."""
    writer = streams.ShardWriter if has_piece_checksums else streams.FileSystemWriter
    with mock.patch.object(streams.ShardWriter, "write_data", writer.write_data):
        for step in (1, 2):
            save(f"{server.run}/{step}.ckpt", step)
    assert finding.fetch(Location.of(f"{server.run}/2.ckpt"), read)[1] == {2}
    first, second = (f"{server.bucket}/{key}" for key in server.keys(server.bucket) if key.endswith(".distcp"))
    server.call("PUT", second, server.call("GET", first).data)
    with pytest.raises(OSError, match=r"2.ckpt is damaged: __0_0.distcp"):
        finding.fetch(Location.of(f"{server.run}/2.ckpt"), read)


@FORMS
def test_a_checkpoint_that_is_replaced_during_its_download_is_fetched_again(server, rank, sharded):
    path, steps = f"{server.run}/last.ckpt", iter([2])
    save(path, 1, sharded)

    def interrupted(checkpoint):
        with Reader(checkpoint) as reader:
            contents = reader.read()
            contents["state_dict"]["a"].keep_whole()
            for step in steps:
                save(path, step, sharded)
            return steps_in(contents)

    assert finding.fetch(Location.of(path), interrupted)[1] == {2}


# metrics.csv


@pytest.mark.parametrize("status", [403, 500, s3.HANG_UP])
@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_a_failed_write_of_metrics_stops_nothing_and_loses_no_row(server, method, status):
    MetricsFile(server.run).log_metrics({"loss": 0}, 0)
    metrics = MetricsFile(server.run)
    server.fail = lambda request: status if request.method == method else None
    with pytest.warns(UserWarning, match=r"Could not write .*metrics.csv"):
        metrics.log_metrics({"loss": 1}, 1)
    metrics.log_metrics({"loss": 2}, 2)
    metrics.after_save_checkpoint(None)
    server.fail = lambda request: None
    metrics.finalize("success")
    rows = csv.reader(server.call("GET", f"{server.bucket}/team/run/metrics.csv").text.splitlines())
    assert list(rows)[1:] == [["0", "0.0", "0"], ["1", "1.0", "1"], ["2", "2.0", "1"]]


def test_a_run_that_was_killed_in_its_first_save_starts_again(server):
    server.call("PUT", f"{server.bucket}/team/run/checkpoints/last.ckpt/lit_cp.json", b"{}")
    ((printed, status),) = fit(server, server.run, "--trainer.max_steps=1", "--ckpt_path=last", size=1)
    assert status == 0 and "checkpoint: " in printed, status


def test_a_run_whose_metrics_cannot_be_written_or_read_ends_well(server):
    server.fail = lambda request: 403 if "metrics.csv" in request.key or "loss.png" in request.key else None
    server.call("PUT", f"{server.bucket}/team/run/metrics.csv", b"step\n")
    ((printed, status),) = fit(server, server.run, "--trainer.max_steps=2", size=1)
    assert status == 0 and "checkpoint: " in printed
    assert (
        json.loads(server.call("GET", f"{server.bucket}/team/run/checkpoints/last.ckpt/lit_cp.json").data)["step"] == 2
    )


# The lease


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("status", [403, 500, s3.HANG_UP])
def test_a_lease_outlasts_renewals_that_fail(server, rank, status):
    lock = folder.lock_file(Location.of(server.run))
    with folder.locked(lock, dist.group.WORLD) as require_lock:
        server.requests, server.fail = [], from_request(0, status, times=4)
        wait_until(lambda: len(server.requests) > 4)
        with pytest.raises(OSError, match="in use by another job"), folder.locked(lock, dist.group.WORLD):
            pass
        require_lock()
    assert not server.keys(server.bucket)


def test_a_job_that_lost_its_lease_in_an_outage_saves_no_more(server, rank):
    lock, path = folder.lock_file(Location.of(server.run)), Location.of(f"{server.run}/last.ckpt")
    save(path.url, 7)
    with folder.locked(lock, dist.group.WORLD) as require_lock:
        server.fail = lambda request: 503
        time.sleep(folder.SILENCE)
        server.call("PUT", lock.url.removeprefix("s3://"), b"process 1 on elsewhere\n0")
        server.fail = lambda request: None
        with pytest.raises(OSError, match=r"Another job took over .* process 1 on elsewhere"):
            writing.write(path, dist.group.WORLD, None, {}, True, require_lock)
        with pytest.raises(OSError, match="Another job took over"):
            writing.remove(path, require_lock)
    assert read(finding.at(path)) == {7} and lock.read().startswith(b"process 1 on elsewhere")
