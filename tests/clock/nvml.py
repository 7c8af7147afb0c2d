"""NVML's answers about the simulated GPU. Like the real ones, they describe the present moment."""

import pynvml

from tests.clock import simulation


def install():
    answers = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "simulated",
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetComputeMode": _compute_mode,
        "nvmlDeviceGetCurrentClocksEventReasons": _reasons,
        "nvmlDeviceGetClockInfo": _mhz,
        "nvmlDeviceGetMaxClockInfo": lambda gpu, kind: simulation.FULL_MHZ,
    }
    for name, answer in answers.items():
        assert hasattr(pynvml, name)
        setattr(pynvml, name, answer)


def _compute_mode(gpu):
    if simulation.cuda.is_exclusive:
        return pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    return pynvml.NVML_COMPUTEMODE_DEFAULT


def _is_hot():
    return simulation.HOT in simulation.cuda.running()


def _reasons(gpu):
    return pynvml.nvmlClocksEventReasonSwThermalSlowdown if _is_hot() else 0


def _mhz(gpu, kind):
    return simulation.THROTTLED_MHZ if _is_hot() else simulation.FULL_MHZ
