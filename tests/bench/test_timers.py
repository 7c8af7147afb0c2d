"""Tests that take `gpu` run on the fake device, and on CUDA: a real GPU, or the simulated clock."""

import functools
import itertools
import statistics
import time

import pytest
import torch

from tests.bench.fake_gpu import WARM_FACTOR, FakeGpu
from tests.clock import simulation
from tests.helpers import IS_SIMULATED
from tritonbench_attn.bench.timers import TimerError, make_timer
from tritonbench_attn.config import TIMERS
from tritonbench_attn.errors import CaptureError
from tritonbench_attn.hardware.devices import Gpu


class CudaGpu(Gpu):
    def __init__(self):
        super().__init__(torch.device("cuda", 0))
        self.leave_default_stream()
        self.flush_cache()
        for _ in range(50):  # raises the clocks before a spin's length is calibrated
            self._spin_units(1000)
        self.spin(1)
        self.synchronize()

    def kernel(self, ms):
        self.spin(ms)

    def pause_host(self, ms):
        if IS_SIMULATED:
            simulation.cuda.host_ms += ms
        else:
            time.sleep(ms / 1e3)

    def side_kernel(self, ms, *, forks, joins):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        if forks:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            self.kernel(ms)
        if joins:
            main.wait_stream(side)


@pytest.fixture(params=["fake", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.clock])])
def gpu(request):
    if request.param == "fake":
        yield FakeGpu()
    elif IS_SIMULATED and "profile" in request.node.name:
        pytest.skip("the profiler needs a real GPU")
    else:
        yield CudaGpu()
        torch.cuda.set_stream(torch.cuda.default_stream())


def median_ms(timer):
    return statistics.median(timer.sample().ms for _ in range(7))


def slow_to_launch(gpu):
    def call():
        gpu.pause_host(3)
        gpu.kernel(1)

    return call


@pytest.mark.parametrize("name", TIMERS)
def test_every_timer_waits_for_the_kernel(gpu, name):
    timer = make_timer(name, gpu, lambda: gpu.kernel(2), cold=True)
    assert median_ms(timer) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("name", ["events", "cudagraph", "profiler"])
def test_device_timers_leave_out_a_slow_host(gpu, name):
    timer = make_timer(name, gpu, slow_to_launch(gpu), cold=True)
    assert timer.sample().ms < 1.5  # the first sample too, before any spin has been learnt
    assert median_ms(timer) == pytest.approx(1, rel=0.1)
    assert timer.warnings() == []


def test_the_wall_clock_includes_a_slow_host(gpu):
    assert median_ms(make_timer("wall", gpu, slow_to_launch(gpu), cold=True)) > 3.9


@pytest.mark.parametrize("name", ["events", "profiler", "wall"])
def test_host_time_is_the_launch_alone(gpu, name):
    def call():
        gpu.pause_host(3)
        gpu.kernel(20)

    assert 3 <= make_timer(name, gpu, call, cold=True).sample().host_ms < 10


def test_a_call_that_synchronises_is_timed_and_says_so(gpu):
    def call():
        gpu.kernel(2)
        gpu.synchronize()

    timer = make_timer("events", gpu, call, cold=True)
    assert median_ms(timer) == pytest.approx(2, rel=0.1)
    assert "synchronises" in timer.warnings()[0]


def test_a_profile_without_kernels_is_an_error(gpu):
    with pytest.raises(TimerError, match="no kernel"):
        make_timer("profiler", gpu, lambda: None, cold=True).sample()


@pytest.mark.parametrize("name", TIMERS)
@pytest.mark.parametrize(("cold", "expected"), [(True, 1), (False, WARM_FACTOR)])
def test_the_flush_happens_and_is_not_timed(name, cold, expected):
    gpu = FakeGpu()
    timer = make_timer(name, gpu, lambda: gpu.kernel(1), cold=cold)
    assert median_ms(timer) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("name", TIMERS)
def test_the_device_is_left_idle_for_the_next_backend(name):
    gpu = FakeGpu()

    def call():
        gpu.kernel(1)
        gpu.side_stream_until = gpu.busy_until + 5

    make_timer(name, gpu, call, cold=True).sample()
    assert gpu.host >= max(gpu.busy_until, gpu.side_stream_until)


@pytest.mark.parametrize("ms", [0.03, 5])
@pytest.mark.parametrize(("forks", "joins"), [(True, False), (False, True), (False, False)])
def test_work_on_another_stream_outside_the_events_is_an_error(forks, joins, ms):
    gpu = FakeGpu()
    timer = make_timer(
        "events", gpu, lambda: gpu.side_kernel(ms, forks=forks, joins=joins), cold=True
    )
    assert median_ms(timer) < ms
    with pytest.raises(TimerError, match="another stream"):
        timer.require_all_work_timed()


def test_work_on_a_stream_that_is_forked_and_joined_is_timed(gpu):
    timer = make_timer("events", gpu, lambda: gpu.side_kernel(2, forks=True, joins=True), cold=True)
    assert median_ms(timer) == pytest.approx(2, rel=0.1)
    timer.require_all_work_timed()


@pytest.mark.gpu
def test_the_real_profiler_shows_work_that_another_stream_does_during_the_spin():
    gpu = CudaGpu()
    call = functools.partial(gpu.side_kernel, 0.03, forks=False, joins=True)
    timer = make_timer("events", gpu, call, cold=True)
    timer.sample()
    torch.cuda.set_stream(torch.cuda.default_stream())
    with pytest.raises(TimerError, match="another stream"):
        timer.require_all_work_timed()


def test_a_host_that_is_slow_to_synchronise_is_not_taken_for_another_stream():
    gpu = FakeGpu()
    gpu.synchronize_ms = 0.2
    timer = make_timer("events", gpu, lambda: gpu.kernel(1), cold=True)
    assert median_ms(timer) == pytest.approx(1)
    timer.require_all_work_timed()


def test_a_profile_that_lost_a_kernel_is_retaken():
    gpu, losses = FakeGpu(), itertools.cycle([1, 0])
    whole = gpu.kernel_times
    gpu.kernel_times = lambda call: whole(call)[next(losses) :]
    timer = make_timer("profiler", gpu, lambda: [gpu.kernel(2), gpu.kernel(2)], cold=True)
    assert [timer.sample().ms for _ in range(4)] == pytest.approx([2 + 2 * WARM_FACTOR] * 4)


def test_a_failed_capture_is_an_error_not_another_timer():
    gpu = FakeGpu()
    with pytest.raises(CaptureError):
        make_timer("cudagraph", gpu, gpu.synchronize, cold=True)


def test_a_graph_is_replayed_rather_than_called_again():
    gpu, calls = FakeGpu(), []
    timer = make_timer("cudagraph", gpu, lambda: calls.append(gpu.kernel(1)) or "out", cold=True)
    timer.sample()
    assert (len(calls), timer.call()) == (1, "out")
