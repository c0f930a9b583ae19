"""No process or temporary folder of ours outlives a signal or a time limit."""

import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

import numpy as np
import psutil
import pytest
import tiny
import torch
from click.testing import CliRunner
from executorch.exir import to_edge
from torch import nn
from torch.testing._internal.common_dtype import all_types_and_complex_and

import torchgraphviz as tgv
from torchgraphviz.cli import main
from torchgraphviz.run.runtime import logs, lowering
from torchgraphviz.run.runtime import process as runtime
from torchgraphviz.run.runtime.child import Receiver, Sender


def wait_until(is_so, seconds=60):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_nothing_is_left(job, is_under_way, number):
    """The job runs in a fork, which gets the signal once its descendants show that it is busy."""
    os.mkdir("tmp")
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.environ["TMPDIR"] = tempfile.tempdir = os.path.abspath("tmp")
            job()
        finally:
            os._exit(0)
    caller = psutil.Process(child)
    wait_until(lambda: is_under_way(caller))
    time.sleep(0.2)
    family = caller.children(recursive=True)
    os.kill(child, number)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -number
    wait_until(lambda: not any(map(is_alive, family)), 10)
    assert not [name for name in os.listdir("tmp") if name.startswith("tmp")]


def starts_a_compiler(program):
    tempfile.mkdtemp()
    compiler = subprocess.Popen(["sleep", "60"])
    Path("pid.part").write_text(str(compiler.pid))
    os.rename("pid.part", "pid")
    compiler.wait()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_a_lowering_and_its_compiler(number):
    program = tiny.program(lambda m, x: x.sin())
    assert_nothing_is_left(
        lambda: tgv.locate(program, starts_a_compiler), lambda _: os.path.exists("pid"), number
    )


def test_a_signal_ends_the_runtime():
    image = (torch.randn(1, 128, 192, 192),)
    program = tiny.program(lambda m, x: m.c(m.c(m.c(x))), image, c=nn.Conv2d(128, 128, 3))
    to_edge(program).to_executorch().save("model.pte")

    def computes(caller):
        workers = (worker for child in caller.children() for worker in child.children())
        return any(worker.cpu_times().user > 0.5 for worker in workers)

    assert_nothing_is_left(lambda: tgv.measure("model.pte", image), computes, signal.SIGTERM)


def test_a_signal_ends_graphviz(monkeypatch):
    Path("dot").write_text(f"#!/bin/sh\ntouch {Path('started').absolute()}\nexec sleep 60\n")
    Path("dot").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=":")
    graph = tgv.read(tiny.program(lambda m, x: x.sin()))
    assert_nothing_is_left(
        lambda: tgv.draw_graph(graph, "g.svg"), lambda _: os.path.exists("started"), signal.SIGTERM
    )


def test_a_time_limit_ends_what_lower_started():
    found = tgv.locate(tiny.program(lambda m, x: x.sin()), starts_a_compiler, time_limit=2)
    assert "The time ran out" in found.notes[0]
    pid = int(Path("pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid)), 10)


def test_a_time_limit_holds_where_there_is_no_fork(monkeypatch):
    monkeypatch.setattr(lowering, "sys", types.SimpleNamespace(platform="darwin"))
    handler, finished = signal.getsignal(signal.SIGINT), []

    def slowly(program):
        time.sleep(30)
        finished.append(program)

    found = tgv.locate(tiny.program(lambda m, x: x.sin()), slowly, time_limit=1)
    assert "The time ran out" in found.notes[0] and not finished
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_locate_relays_the_compilers_line_and_the_place_without_folders(platform, monkeypatch):
    monkeypatch.setattr(lowering, "sys", types.SimpleNamespace(platform=platform))

    def complains(program):
        os.write(2, b"E 00:00 executorch:backend_delegate.mm:12] no /home/ann/secret/model.bin\n")
        return {}.get("node").op

    error = tgv.locate(tiny.program(lambda m, x: x.sin()), complains).error
    assert "AttributeError in test_processes.py:" in error
    assert error.endswith("The compiler printed: no model.bin.")


@pytest.mark.parametrize(
    ("printed", "published"),
    [
        ("reading /tmp/x.bin failed for input/output 3", "reading x.bin failed for input/output 3"),
        ("no /opt/qnn/libA.so or /opt/qnn/libB.so", "no libA.so or libB.so"),
        ("in '/home/o'brien/secret/model.py' and ~/secret/a.py", "in 'model.py' and a.py"),
        ("at {here}/Ann Lee/gone/model.py: 1 / 2 of in/out", "at model.py: 1 / 2 of in/out"),
        (r"at C:\Users\ann\model.py:3", "at model.py:3"),
        ("see https://pytorch.org/executorch/x.html", "see https://pytorch.org/executorch/x.html"),
    ],
)
def test_a_compilers_line_loses_its_folders_and_none_of_its_words(printed, published):
    os.mkdir("Ann Lee")
    assert logs.without_folders(printed.format(here=Path.cwd())) == published


def test_what_a_compiler_prints_before_it_aborts_is_not_lost():
    script = (
        "import os\n"
        "from torchgraphviz.run.runtime.logs import overheard\n"
        "with overheard():\n"
        "    os.write(2, b'the real cause'); os.kill(os.getpid(), 9)\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr == "the real cause"


def test_threads_that_listen_at_once_leave_the_standard_error_as_it_was():
    def listen(seconds):
        with logs.overheard():
            time.sleep(seconds)

    before = os.fstat(2).st_ino
    threads = [threading.Thread(target=listen, args=(seconds,)) for seconds in (0.1, 0.2)]
    for thread in threads:
        thread.start()
        time.sleep(0.02)
    for thread in threads:
        thread.join()
    assert os.fstat(2).st_ino == before


def standing_in(script, monkeypatch):
    """A child that runs this script, in place of ExecuTorch's runtime."""
    Path("stand_in.py").write_text(script)
    start = subprocess.Popen

    def started(words, **options):
        is_runtime = words[0] == sys.executable
        return start([sys.executable, "stand_in.py"] if is_runtime else words, **options)

    monkeypatch.setattr(subprocess, "Popen", started)
    return runtime._Child()


def test_the_runtimes_complaint_is_found_after_a_long_log(monkeypatch):
    script = (
        "import pickle, sys\n"
        "while True:\n"
        "    sys.stderr.write(pickle.load(sys.stdin.buffer)[0]); sys.stderr.flush()\n"
        "    pickle.dump((True, None), sys.stdout.buffer); sys.stdout.flush()\n"
    )
    child = standing_in(script, monkeypatch)
    child.ask(("a line of an earlier, healthy request\n" * 2000,))
    child.ask(("[method.cpp:10] Missing operator\n",))
    assert child.complaint() == "Missing operator"
    child.close()


def test_a_crash_with_a_status_of_windows_is_a_failure_of_the_file(monkeypatch):
    running = runtime.Runtime(types.SimpleNamespace(files=["model.pte"]), 60)
    running._child = standing_in("", monkeypatch)
    running._child.process.wait()
    running._child.process.returncode = 0xC0000005
    with pytest.raises(runtime.FileFailure, match=r"it crashed \(exit status 0xC0000005\)"):
        running._ask("run", [])


def sent(value):
    Sender(pipe := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return Receiver(io.BytesIO(pipe.getvalue())).load()


@pytest.mark.parametrize("dtype", all_types_and_complex_and(torch.bool, torch.half, torch.bfloat16))
def test_a_tensor_reaches_the_runtime_as_it_is(dtype):
    torch.manual_seed(0)
    whole = torch.testing.make_tensor(2, 3, 4, 5, dtype=dtype, device="cpu")
    tensors = {
        "plain": whole,
        "channels last": whole.contiguous(memory_format=torch.channels_last),
        "with gaps": whole[1, :, 1::2],
        "expanded": whole[0, 0, 0].expand(3, 5),
        "scalar": whole[1, 1, 1, 1],
        "empty": torch.empty(0, 3, dtype=dtype),
        "conjugate": whole.conj(),
    }
    torch.testing.assert_close(sent(tensors), tensors, rtol=0, atol=0, check_stride=True)


def test_inputs_in_a_form_that_is_easily_mistaken():
    program = tiny.program(lambda m, x: x.sin())
    torch.export.save(program, "model.pt2")
    tiny.ROW[0].numpy().tofile("input.bin")
    torch.save(program.example_inputs, "example.pt")

    def run(inputs):
        return CliRunner().invoke(main, ["run", "model.pt2", "--inputs", inputs, "-o", "out.npy"])

    assert "rename it to .raw" in run("input.bin").stderr
    assert run("example.pt").exit_code == 0
    assert torch.from_numpy(np.load("out.npy")).equal(tiny.ROW[0].sin())
