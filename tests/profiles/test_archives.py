import gc
import gzip
import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import openpyxl
import pytest

from fusebench.errors import InputError
from fusebench.profiles.analysis import analyze
from fusebench.profiles.readers import archives
from tests.profiles.captures import OUTPUT, kernel_rows, npu_capture, ops_of, write_csv

TABLE = b"Name,Duration(us)\nAdd,5\n"


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def tarred(path, members):
    """A text value is the target of a link."""
    with tarfile.open(path, "w:gz") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


PACKERS = pytest.mark.parametrize(("pack", "name"), [(zipped, "p.zip"), (tarred, "p.tar.gz")])


@pytest.mark.parametrize("form", ["zip", "gztar", "tar", "xztar"])
def test_a_packed_capture_gives_what_its_folder_does_and_leaves_nothing(tmp_path, home, form):
    for rank in (0, 1):
        npu_capture(tmp_path / "run" / f"算子{rank}_ascend_pt", [("Add", 1 + rank), ("Mul", 4)], rank=rank)
    shutil.make_archive(tmp_path / "sent" / "run", form, tmp_path, "run")
    (archive,) = (tmp_path / "sent").iterdir()
    for path in (archive, archive.parent):
        packed, plain = analyze(path), analyze(tmp_path / "run")
        assert [(device.rank, device.ops) for device in packed.devices] == [
            (device.rank, device.ops) for device in plain.devices
        ]
        assert packed.gaps == []
    assert list((home / "unpacked").iterdir()) == []


def test_two_archives_are_compared_from_the_command_line(tmp_path, home, cli):
    before = zipped(tmp_path / "a.zip", {"kernel_details.csv": TABLE})
    after = tarred(tmp_path / "b.tgz", {"kernel_details.csv": TABLE.replace(b"5", b"3")})
    done = cli("compare", before, after, "--json")
    assert [op["delta_us"] for op in json.loads(done.stdout)["ops"]] == [-2]
    assert list((home / "unpacked").iterdir()) == []


@pytest.mark.parametrize(
    "name", [f"run\\{OUTPUT}\\kernel_details.csv", "/data/kernel_details.csv", "run/my.csv"]
)
def test_names_as_windows_and_tar_write_them_stay_inside(tmp_path, name):
    members = {name: TABLE, "__MACOSX/._kernel_details.csv": b"\0"}
    assert ops_of(analyze(zipped(tmp_path / "p.zip", members))) == {"Add": (1, 5)}


@PACKERS
def test_a_name_that_climbs_out_is_refused(tmp_path, home, pack, name):
    with pytest.raises(InputError, match="would land outside"):
        analyze(pack(tmp_path / name, {"kernel_details.csv": TABLE, "a/../../../x.csv": TABLE}))
    assert sorted(path.name for path in home.rglob("*")) == ["active", "unpacked"]


def test_links_are_neither_made_nor_followed(tmp_path):
    outside = write_csv(tmp_path / "outside" / "op_statistic.csv", [{"OP Type": "Secret"}])
    members = {"out": str(outside.parent), "out/kernel_details.csv": TABLE, "op_statistic.csv": str(outside)}
    analysis = analyze(tarred(tmp_path / "p.tgz", members))
    assert (ops_of(analysis), list(outside.parent.iterdir())) == ({"Add": (1, 5)}, [outside])
    assert "op_statistic.csv is a link" in analysis.gaps[0]


@PACKERS
@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"MAX_UNPACKED_BYTES": 1000}, "unpacks to more than"),
        ({"MAX_MEMBERS": 1}, "more than 1 files"),
        ({"_ALWAYS_ALLOWED_BYTES": 0}, "expands more than 500 times"),
    ],
)
def test_an_archive_past_a_limit_is_refused(tmp_path, monkeypatch, home, pack, name, limits, message):
    for key, value in limits.items():
        monkeypatch.setattr(archives, key, value)
    with pytest.raises(InputError, match=message):
        analyze(pack(tmp_path / name, {"kernel_details.csv": TABLE, "raw.bin": bytes(1 << 20)}))
    assert list((home / "unpacked").iterdir()) == []


@PACKERS
def test_an_archive_cut_or_changed_anywhere_is_never_taken_for_whole(tmp_path, home, pack, name):
    table = write_csv(tmp_path / "k.csv", kernel_rows([("Add", at) for at in range(1, 200)])).read_bytes()
    data = (path := pack(tmp_path / name, {"kernel_details.csv": table})).read_bytes()
    for at in [*range(5, len(data), len(data) // 12), len(data) - 6]:
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]):
            path.write_bytes(damaged)
            try:
                analysis = analyze(path)
                assert analysis.gaps or ops_of(analysis) == {"Add": (199, 19900)}
            except InputError as error:
                assert str(error).startswith(str(path))
    gc.collect()
    assert list((home / "unpacked").iterdir()) == []


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"kernel_details.csv": TABLE + b"Mul,x\n"}, r"p\.zip/kernel_details\.csv, line 3"),
        ({"rank0.tar.gz": b"x"}, "an archive within the archive"),
        ({"OPPROF_1/OpBasicInfo.csv": TABLE[:4]}, "msprof op"),
        ({"r/FRAMEWORK/torch.op_range": b"x"}, r"p\.zip/r: incomplete.*raw data"),
        ({"a/kernel_details.csv": TABLE, "b/kernel_details.csv": TABLE}, r"p\.zip: holds 2 capture"),
    ],
)
def test_a_refusal_names_the_archive_and_the_cause(tmp_path, members, message):
    with pytest.raises(InputError, match=message) as refusal:
        analyze(zipped(tmp_path / "p.zip", members))
    assert "unpacked/" not in str(refusal.value)


@pytest.mark.parametrize("name", ["k.xlsx", "k.csv", "kernel_details.csv"])
def test_a_workbook_is_named_as_one(tmp_path, name):
    openpyxl.Workbook().save(tmp_path / name)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=r"is a workbook.*Save the sheet as CSV"):
            analyze(path)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.7z", b"7z\xbc\xaf\x27\x1c", "7-Zip"),
        ("k.csv.gz", gzip.compress(TABLE, mtime=0), "compressed with gzip"),
        ("trace.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("trace_view.json", b"<!DOCTYPE html>", "web page"),
        ("trace_view.json", bytes(2000), "only zero bytes"),
        ("kernel_details.csv", b"", "is empty"),
        ("run.nsys-rep", b"NVIDIA", "Nsight Systems"),
        ("p.tar.gz", b"\x1f\x8b\x08", "damaged archive"),
    ],
)
def test_a_file_of_another_kind_is_named_alone_or_in_a_folder(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=cause):
            analyze(path)


@PACKERS
def test_folders_nested_past_the_limit_are_refused(tmp_path, home, pack, name):
    with pytest.raises(InputError, match="nested over 100 deep"):
        analyze(pack(tmp_path / name, {"a/" * 1500 + "kernel_details.csv": TABLE}))
    assert list((home / "unpacked").iterdir()) == []
    (tmp_path / "plain" / ("a/" * 150)).mkdir(parents=True)
    with pytest.raises(InputError, match="nested over 100 deep"):
        analyze(tmp_path / "plain")


@pytest.mark.parametrize("ranks", [(), (1,)])
def test_an_archive_of_two_ranks_cut_anywhere_names_the_cut(tmp_path, ranks):
    for rank in (0, 1):
        npu_capture(tmp_path / "run" / f"{rank}_ascend_pt", [("Add", 1)] * 200, rank=rank)
    data = (path := Path(shutil.make_archive(tmp_path / "run", "tar", tmp_path, "run"))).read_bytes()
    for share in (0.2, 0.45, 0.6, 0.8):
        path.write_bytes(data[: int(len(data.rstrip(b"\0")) * share)])
        try:
            said = " ".join(analyze(path, ranks=ranks).gaps)
        except InputError as error:
            said = str(error)
        assert "run.tar is a cut-off or damaged archive" in said


def test_several_archives_are_listed(tmp_path):
    for name in ("a.zip", "b.zip"):
        zipped(tmp_path / name, {"kernel_details.csv": TABLE})
    with pytest.raises(InputError, match=r"2 archives \(a\.zip, b\.zip\)"):
        analyze(tmp_path)
