"""Files that are damaged, foreign or too new are refused, and a failed write loses nothing."""

import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mfshrink as mf

X = np.vander(np.linspace(0, 1, 9), 3)
FIT = mf.Ridge(X).fit(np.arange(9.0) ** 3, 0.1)
FIT.save(_file := io.BytesIO())
GOOD = _file.getvalue()


def repacked(**changes):
    """With other members, or other fields of the document."""
    with zipfile.ZipFile(io.BytesIO(GOOD)) as source:
        members = {name: source.read(name) for name in source.namelist()}
    members |= changes.pop("members", {})
    members["model.json"] = json.dumps(json.loads(members["model.json"]) | changes)
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in filter(members.get, members):
            archive.writestr(name, members[name])
    return file.getvalue()


def npy(array=None, **header):
    file = io.BytesIO()
    if header:
        np.lib.format.write_array_header_1_0(file, {"fortran_order": False, **header})
    else:
        np.save(file, array)
    return file.getvalue()


def npz():
    np.savez(file := io.BytesIO(), X=X)
    return file.getvalue()


BAD = {
    "is empty": lambda: b"",
    "not a saved model": lambda: b"a,b\n1,2\n",
    "has no model.json": npz,
    "is a pickle.*convert_pickle": lambda: pickle.dumps(FIT),
    "cut short": lambda: GOOD[:-30],
    "version 2.*upgrade": lambda: repacked(version=2, rule={"$new": 1}),
    "oversized member: 0.npy": lambda: repacked(members={"0.npy": bytes(2**25)}),
    "declares a size": lambda: repacked(members={"0.npy": npy(descr="<f8", shape=(10**12,))}),
    "holds object": lambda: repacked(members={"0.npy": npy(np.array([{}]))}),
    "coef has shape": lambda: repacked(members={"0.npy": npy(np.ones((3, 2)))}),
    "1.npy": lambda: repacked(members={"1.npy": None}),
    "tree is missing or unknown": lambda: repacked(rule={"kind": "tree"}),
}


@pytest.mark.parametrize("message", BAD)
def test_refusals_name_the_file_and_the_cause(message, tmp_path):
    (path := tmp_path / "model.mfs").write_bytes(BAD[message]())
    with pytest.raises(ValueError, match=f"model.mfs .*{message}"):
        mf.load(path)


def test_a_changed_byte_is_refused_or_harmless():
    refused, right = 0, FIT.predict(X)
    for place in range(len(GOOD)):
        damaged = bytearray(GOOD)
        damaged[place] ^= 1 << place % 8
        try:
            assert_array_equal(mf.load(io.BytesIO(damaged)).predict(X), right)
        except ValueError:
            refused += 1
    assert refused > len(GOOD) * 0.8


def test_a_file_may_be_packed_again_and_read_by_numpy():
    assert_array_equal(mf.load(io.BytesIO(repacked())).predict(X), FIT.predict(X))
    assert_array_equal(np.load(io.BytesIO(GOOD), allow_pickle=False)["0"][:, 0], FIT.coef)


@pytest.mark.parametrize("step", [(os, "replace"), (os, "fsync"), (np.lib.format, "write_array")])
def test_a_failed_write_leaves_the_old_file(step, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.mfs").write_bytes(b"old")
    path.chmod(0o640)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(*step, full)
        FIT.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    FIT.save(str(path))
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (GOOD, 0o640)
