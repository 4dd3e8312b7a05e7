"""Several columns and groups of rows are each smoothed as they would be alone."""

import json
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf
from mfshrink.cli import groups

rng = np.random.default_rng(0)
SIZES = {"a": 40, "b": 25, "=c": 12, "lone": 1}
TABLE = pd.concat(
    pd.DataFrame({"site": site, "t": rng.integers(0, 60, size), "step": range(size)})
    for site, size in SIZES.items()
).sort_values("step", kind="stable", ignore_index=True)
TABLE["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(TABLE.t, "D")
TABLE["w"] = rng.integers(1, 4, len(TABLE)) / 2
for name, noise in ("u", 0.2), ("v", 0.5):
    waves = np.sin(TABLE.t / 9) + np.sin(TABLE.step / 7)
    TABLE[name] = (waves + noise * rng.standard_normal(len(TABLE))).round(4)
TABLE.loc[TABLE.step.isin([5, 6, 10, 11, 24]), "u"] = np.nan
TABLE.loc[(TABLE.site == "a") & (TABLE.step == 20), "v"] = 50


@pytest.mark.parametrize("small", [2**15, 0], ids=["one block", "several"])
@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("", {}),
        ("--lam 3 --order 3 --max-gap 1", {"lam": 3, "order": 3, "max_gap": 1}),
        ("--cutoff 9 --weights w", {"cutoff": 9, "weights": "w"}),
        ("--df 4 --x t --max-gap 1", {"df": 4, "x": "t", "max_gap": 1}),
        ("--lam 9 --robust", {"lam": 9, "robust": True}),
        (
            "--cutoff 2w --x day --max-gap 3d",
            {"cutoff": timedelta(14), "x": "day", "max_gap": timedelta(3)},
        ),
    ],
    ids=str,
)
def test_groups_are_smoothed_as_if_alone(command, monkeypatch, line, options, small):
    monkeypatch.setattr(groups, "_SMALL", small)
    monkeypatch.setattr(groups, "_PADDING", 1.2)
    TABLE.to_csv("in.csv", index=False)
    facts = json.loads(
        command(f"smooth in.csv --column u v --by site {line} --band --json -o o.csv")
    )
    out = pd.read_csv("o.csv")
    assert set(out.site) == {"a", "b", "'=c", "lone"} and facts["empty"] == 2
    assert out.u_smooth[out.site == "lone"].isna().all()
    for site, rows in TABLE[TABLE.site != "lone"].groupby("site"):
        own = {key: rows[v] if isinstance(v, str) else v for key, v in options.items()}
        for place, name in enumerate("uv"):
            alone = mf.smooth(rows[name], **own)
            assert_allclose(out.loc[rows.index, f"{name}_smooth"], alone.fitted, atol=2e-3)
            assert_allclose(out.loc[rows.index, f"{name}_upper"], alone.band()[1], 2e-3, 2e-3)
            df = facts["df"][facts["groups"]["site"].index(site)][place]
            assert df == pytest.approx(alone.df.value, 2e-3)
    if "robust" in options:
        assert list(out.v[out.v_outlier]) == [50]


@pytest.mark.parametrize("weights", [None, "w"])
def test_repeated_rows_of_one_group_do_not_make_it_interpolate(command, weights):
    table = TABLE[TABLE.site != "lone"].drop_duplicates(["site", "t"]).dropna()
    table = pd.concat([table, table[table.site == "b"]], ignore_index=True)
    table.to_csv("in.csv", index=False)
    line = "smooth in.csv --column u --x t --by site -o o.csv"
    command(line + f" --weights {weights}" * bool(weights))
    for _, rows in table.groupby("site"):
        alone = mf.smooth(rows.u, x=rows.t, weights=weights and rows.w)
        assert_allclose(pd.read_csv("o.csv").u_smooth[rows.index], alone.fitted, atol=2e-3)


@pytest.mark.parametrize(("option", "count"), [({}, 150), ({"robust": True}, 30)], ids=str)
def test_short_groups_on_scales_of_their_own_get_the_lam_they_would_alone(command, option, count):
    own = np.random.default_rng(0)
    ids = np.repeat(np.arange(count), own.integers(4, 14, count))
    u, scales = own.random(len(ids)), 10.0 ** own.integers(-3, 4, (2, count))[:, ids]
    y = np.sin(5 * u + ids) + own.choice([0.02, 0.3], count)[ids] * own.standard_t(2, len(ids))
    table = pd.DataFrame({"g": ids, "x": u * scales[0], "w": (0.5 + u) * scales[1], "y": y})
    table.to_parquet("in.parquet")
    line = "smooth in.parquet --column y --x x --weights w --by g -o o.parquet"
    command(line + " --robust" * bool(option))
    alone = [mf.smooth(t.y, x=t.x, weights=t.w, **option).fitted for _, t in table.groupby("g")]
    assert_allclose(pd.read_parquet("o.parquet").y_smooth, pd.concat(alone), atol=2e-3)


def test_many_groups_take_few_calls(command, monkeypatch):
    calls, smooth = [], mf.smooth
    monkeypatch.setattr(mf, "smooth", lambda y, **k: calls.append(y.size) or smooth(y, **k))
    sizes = np.append(rng.integers(3, 9, 500), 3000)
    ids = np.repeat(np.arange(len(sizes)), sizes)
    y = ids + np.arange(len(ids)) / 100
    pd.DataFrame({"g": ids // 9, "h": ids % 9, "y": y}).to_parquet("in.parquet")
    assert "501 groups" in command("smooth in.parquet --column y --by g h --lam 5 -o o.parquet")
    assert len(calls) < 10 and sum(calls) < 10 * len(ids)
    assert_allclose(pd.read_parquet("o.parquet").y_smooth, y, atol=1e-8)


def test_each_column_has_its_own_lam_and_can_be_saved(command):
    TABLE.to_csv("in.csv", index=False)
    command("smooth in.csv --column u --column v --x day -o out.csv --save m.mfs --plot p.png")
    out = pd.read_csv("out.csv")
    command("predict m.mfs in.csv -o again.csv")
    for name in "uv":
        assert_allclose(out[f"{name}_smooth"], mf.smooth(TABLE[name], x=TABLE.day).fitted, 1e-3)
        assert_allclose(pd.read_csv("again.csv")[f"{name}_predicted"], out[f"{name}_smooth"])
    assert command("smooth --column u in.csv") == command("smooth in.csv --column u")
    assert "--save does not apply" in command("smooth in.csv --column u --by site --save n", 2)
    assert "no group of t, step" in command("smooth in.csv --column u --by t step --df 9", 2)
    command("smooth in.csv --column u --by site --plot p.png")


def test_seasons_of_groups_and_their_forecast(command):
    days = pd.date_range("2024-01-01", periods=60)
    week = np.tile([5, 0, 0, 1, 0, 2, 9], 9)[:60] + 0.2 * rng.standard_normal(60)
    one = pd.DataFrame({"shop": "a", "day": days, "y": week}).drop(17)
    pd.concat([one, one[:40].assign(shop="b"), one[:9].assign(shop="c")]).to_csv("in.csv")
    one.to_csv("one.csv")
    line = "--column y --x day --period 1w --json"
    assert json.loads(command(f"smooth in.csv {line} --by shop -o out.csv"))["empty"] == 1
    out = pd.read_csv("out.csv").query("shop == 'a'")
    fit = mf.smooth(one.y, x=one.day, period=timedelta(7))
    assert_allclose(out.y_season_7d, fit.components[timedelta(7)], atol=1e-6)
    assert_allclose(out.y_trend + out.y_season_7d, out.y_smooth)
    command(f"smooth one.csv {line} --robust --band -o out.csv --save m.mfs --plot p.png")
    one.assign(day=one.day + timedelta(60))[:9].to_csv("next.csv")
    assert_allclose(
        json.loads(command("predict m.mfs next.csv --json"))["predicted"], fit.forecast(9)
    )
