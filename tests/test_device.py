"""Finding the GPU, and what `doctor` says of it, on descriptions shaped as ROCm's and CUDA's torch give them."""

from types import SimpleNamespace

import pytest
import torch

from truetile import cli
from truetile.arch import Family, lookup
from truetile.engine.placement import Budget, Limits
from truetile.errors import DeviceError, UnsupportedError
from truetile.models.shapes import named_shape
from truetile.runtime import device as devices

GPU = torch.device("cuda:0")


def forget():
    devices._gpu_arch.cache_clear()
    devices._as_triton_sees.cache_clear()


@pytest.fixture
def install(monkeypatch):
    """Pretend to have one card. ROCm's torch fills in major and minor too, with numbers like NVIDIA's."""

    def installed(target, processors, major=11, minor=0, triton=(3, 6), compiler="gcc", integrated=0):
        card = SimpleNamespace(name="Test Card", major=major, minor=minor, total_memory=48 << 30)
        card.is_integrated, started = integrated, []
        card.gcnArchName, card.multi_processor_count = target or card.name, processors
        monkeypatch.setattr(torch.version, "hip", "7.1.0" if target else None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "init", lambda: started.append(True))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1 if started else 2)  # one that HIP cannot use
        monkeypatch.setattr(devices, "INTERPRETING", False)
        monkeypatch.setattr(devices, "triton_version", lambda: triton)
        monkeypatch.setattr(devices, "c_compiler", lambda: compiler)
        forget()

    for name in ("GPU_ENABLE_WGP_MODE", "HSA_OVERRIDE_GFX_VERSION"):
        monkeypatch.delenv(name, raising=False)
    yield installed
    forget()


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (("gfx90a:sramecc+:xnack-", 110, 9, 0), ("gfx90a", Family.CDNA, 110, 1)),
        (("gfx942:sramecc+:xnack-", 80, 9, 4), ("gfx942", Family.CDNA, 80, 4)),
        (("gfx942:sramecc+:xnack+", 228, 9, 4), ("gfx942", Family.CDNA, 228, 6)),
        (("gfx950:sramecc+:xnack-", 32, 9, 5), ("gfx950", Family.CDNA, 32, 1)),
        (("gfx1151", 20, 11, 5), ("gfx1151", Family.RDNA, 40, 1)),
        (("gfx1201", 32, 12, 0), ("gfx1201", Family.RDNA, 64, 1)),
        ((None, 114, 9, 0), ("sm_90", Family.HOPPER, 114, 1)),
        ((None, 170, 12, 0), ("sm_120", Family.AMPERE, 170, 1)),
    ],
)
def test_the_chip_is_read_from_the_card(install, card, expected):
    install(*card)
    arch = devices.arch_of(GPU)
    assert (arch.name, arch.family, arch.compute_units, arch.chiplets) == expected


def test_gfx1250_and_rdna_without_pairing_report_whole_compute_units(install, monkeypatch):
    install("gfx1250", 256, triton=(3, 9))
    assert devices.arch_of(GPU).compute_units == 256
    monkeypatch.setenv("GPU_ENABLE_WGP_MODE", "0")
    install("gfx1100", 96)
    assert devices.arch_of(GPU).compute_units == 96


@pytest.mark.parametrize(("integrated", "free_gib", "spare_gib", "share"), [(1, 120, 46, 0.5), (0, 40, 40, 0.9)])
def test_the_cache_keeps_within_an_apus_total_and_leaves_the_host_half(
    install, monkeypatch, integrated, free_gib, spare_gib, share
):
    install("gfx1151", 20, integrated=integrated)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gib << 30, 62 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16 << 30)
    budget = Budget(named_shape("qwen3-8b"), torch.bfloat16, GPU, Limits())
    taken = budget.cache_pages(loaded=True) * budget.page_bytes
    assert taken == pytest.approx(share * ((spare_gib << 30) - budget.working_bytes), abs=budget.page_bytes)


@pytest.mark.parametrize(("triton", "hint"), [((3, 6), ""), ((3, 9), ".cs")])
def test_a_hint_is_kept_only_where_triton_can_spell_it(install, triton, hint):
    install("gfx1100", 48, triton=triton)
    assert devices.arch_of(GPU).stream_hint == hint


@pytest.mark.parametrize(
    ("target", "machine", "cause"),
    [
        ("gfx1100", {"triton": None}, "none is installed"),
        ("gfx1100", {"triton": (3, 5)}, "found 3.5"),
        ("gfx1100", {"compiler": None}, "C compiler"),
        ("gfx1030", {"triton": (3, 9)}, "dropped gfx1030"),
        ("gfx1250", {"triton": (3, 7)}, "3.8 or later"),
    ],
)
def test_a_machine_that_cannot_run_the_kernels_is_told_why(install, capsys, target, machine, cause):
    install(target, 40, **machine)
    with pytest.raises(DeviceError, match=cause):
        devices.arch_of(GPU)
    assert cli.run(["doctor"]) == 1
    assert cause in capsys.readouterr().out.splitlines()[-1]


def test_doctor_describes_an_amd_card(install, capsys, monkeypatch):
    install("gfx1150", 8, integrated=1)
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.5.0")
    assert cli.run(["doctor"]) == 0
    said = capsys.readouterr().out
    for part in ("ROCm 7.1.0", "gfx1150, 16 compute units, 48 GiB", "not in the chip table", "compiled for gfx1150"):
        assert part in said
    assert "shared with the host, as HSA_OVERRIDE" in said and "GPU 1" not in said and "overwrite" not in said


def test_doctor_notices_two_tritons_and_a_runtime_that_cannot_start(install, capsys, monkeypatch, tmp_path):
    install("gfx1100", 48)
    for name in ("triton", "pytorch_triton_rocm"):
        (tmp_path / f"{name}-3.6.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    cli.run(["doctor"])
    assert "pytorch-triton-rocm overwrite each other's files" in capsys.readouterr().out

    def refuse():
        raise RuntimeError("No HIP GPUs are available")

    monkeypatch.setattr(torch.cuda, "init", refuse)
    assert cli.run(["doctor"]) == 1
    assert "cannot start it: No HIP GPUs" in capsys.readouterr().out


def test_doctor_names_a_card_that_is_too_old(install, capsys):
    install(None, 40, 7, 5)
    assert cli.run(["doctor"]) == 1
    assert "'sm_75' is not supported" in capsys.readouterr().out


def test_other_devices_are_refused():
    with pytest.raises(UnsupportedError, match="meta"):
        devices.arch_of(torch.device("meta"))


def test_the_cpu_plans_as_another_chip_only_within_the_block(references):
    cpu = torch.device("cpu")
    with devices.cpu_as(lookup("gfx942")):
        assert devices.arch_of(cpu).name == "gfx942"
    assert devices.arch_of(cpu) is None
