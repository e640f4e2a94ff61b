import pytest

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.runtimes.tensorrt import commands
from airflow_edge_provider.runtimes.tensorrt.shapes import ShapeRange
from tests.standins import trtexec_flags

EVERY_VERSION = [(8, 2, 1), (8, 4, 1), (8, 5, 2), (8, 6, 2), (10, 0, 1), (10, 3, 0), (10, 16, 1), (11, 1, 0)]
RANGES = {"x:0": ShapeRange(min=[1, 3], opt=[2, 3], max=[8, 3])}


@pytest.mark.parametrize("version", EVERY_VERSION)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_every_version_accepts_its_flags_and_reads_them_alike(version, precision):
    build = commands.build_flags(version, precision=precision, ranges=RANGES, workspace_mb=512)
    run = [
        *commands.run_flags(version),
        commands.streams_flag(version, 2),
        f"{commands.plugin_flag(version)}=a",
    ]
    flags, _, unknown = trtexec_flags.parse([*build, *run], version)
    assert unknown == []
    assert trtexec_flags.workspace_bytes(flags, version) == 512 * 2**20
    assert trtexec_flags.shapes(flags["maxShapes"]) == {"x:0": [8, 3]}
    assert ("int8" in flags) == (precision == "int8" and version < (11,))
    assert ("fp16" in flags) == (precision != "fp32" and version < (11,))


def test_8_2_is_not_left_with_its_16_mib_workspace():
    assert "--workspace=1024" in commands.build_flags((8, 2, 1), precision="fp16", ranges={})


def test_the_users_memory_pools_share_one_flag_with_the_workspace():
    flags = commands.build_flags(
        (10, 3, 0), precision="fp16", ranges={}, workspace_mb=64, extra=["--memPoolSize=dlaSRAM:1"]
    )
    assert [flag for flag in flags if "memPool" in flag] == ["--memPoolSize=workspace:64,dlaSRAM:1"]


@pytest.mark.parametrize(
    ("extra", "remedy"),
    [
        (["--fp16=false"], "use precision"),
        (["--best"], "use precision"),
        (["--calib=x"], "use calibration_cache"),
        (["--optShapes=x:1"], "use shapes"),
        (["--workspace=4"], "use workspace_mb"),
        (["--memPoolSize=workspace:1024MiB"], "use workspace_mb"),
        (["--saveEngine=/x"], "names the files"),
        (["--useDLACore=1"], "use dla_core"),
        (["--inputIOFormats=fp16:chw"], "types and layout"),
        (["--useCudaGraph"], "timing modes"),
        (["--stronglyTyped"], "leave it out"),
        (["--noTF32", "--noTF32"], "give it once"),
        (["--avgTiming", "4"], "--name=value"),
        (["--noTF32 --fp16"], "--name=value"),
    ],
)
def test_extra_arguments_that_clash_are_refused(extra, remedy):
    with pytest.raises(InputError) as caught:
        commands.build_flags((10, 3, 0), precision="fp16", ranges={}, extra=extra)
    assert remedy in caught.value.remedy


def test_only_flags_that_loading_needs_follow_the_engine():
    extra = ["--staticPlugins=/a.so", "--staticPlugins=/b.so", "--noTF32", "--versionCompatible"]
    commands.check_extra(extra)
    assert commands.run_flags((10, 3, 0), 1, extra) == [
        "--useSpinWait",
        "--useDLACore=1",
        *extra[:2],
        extra[3],
    ]


@pytest.mark.parametrize(
    ("version", "precision", "cause"),
    [((11, 1, 0), "fp16", "no DLA"), ((10, 3, 0), "fp32", "not compute in FP32")],
)
def test_a_dla_build_that_cannot_be_is_refused(version, precision, cause):
    with pytest.raises(InputError, match=cause):
        commands.build_flags(version, precision=precision, ranges={}, dla_core=0)


@pytest.mark.parametrize("name", ["a,b", "it's", "in*"])
def test_names_that_trtexec_would_misread_are_refused(name):
    with pytest.raises(InputError, match="cannot be given the input name"):
        commands.shapes_flag({name: [1]})
