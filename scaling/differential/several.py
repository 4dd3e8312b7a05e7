"""Problems with several penalties: tables with terms, and columns in groups."""

from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

import numpy as np
import scipy.sparse as sp
from scipy.interpolate import BSpline

import mfshrink as mf
from mfshrink import terms
from scaling.differential import designs
from scaling.differential.designs import UNIX_TIME, draw_design, draw_response, draw_weights
from scaling.differential.mixed import Mixed, Part
from scaling.differential.problems import FORMS, Problem
from scaling.differential.signals import differences, draw_graph, incidence

FIRST_SEED = 100_000  # those below have one penalty
FAMILIES = {"additive": 0.65, "groups": 0.35}
_SHARES = [0.45, 0.2, 0.1, 0.1, 0.15]  # of factors, smooths, tensors, linear terms and blocks


@dataclass(repr=False)
class SeveralProblem(Problem):
    """Its `dense` is the family whose member 1 has the `lams` of the checks with no search."""

    mixed: Mixed = field(kw_only=True)
    lam = 1.0

    @cached_property
    def lams(self):
        rng, (low, high) = np.random.default_rng([self.seed, 1]), self.mixed.range.T
        logs = rng.uniform(low - 7, high + 3)
        if rng.random() < 0.6:
            near = np.log(self.mixed.descend((low + high) / 2)[0]).clip(low - 9, high + 5)
            logs = near + rng.uniform(-3, 3, len(low))
        is_out = rng.random(len(low)) < 0.1
        is_out &= self.mixed.spectra[is_out].any(axis=0).sum() < self.mixed.is_penalised.sum() / 2
        return np.where(is_out, np.inf, np.exp(logs))

    @cached_property
    def dense(self):
        return self.mixed.family(self.lams)

    def by_name(self, values):
        """A value for each penalty, as ``lam=`` takes them."""
        rest = iter(values)
        each = {p.name: tuple(float(next(rest)) for _ in p.spectra) for p in self.mixed.parts}
        return {name: own if own[1:] else own[0] for name, own in each.items() if own}

    def in_order(self, lams):
        return np.hstack([lams[p.name] for p in self.mixed.parts if len(p.spectra)])


def _modes(root):
    """The eigenvectors and eigenvalues of ``root' root``."""
    _, singular, vectors = np.linalg.svd(root)
    singular = np.pad(singular, (0, len(vectors) - len(singular)))
    return vectors.T, singular**2 * (singular > 1e-12 * singular[0])


def _rowwise(*bases):
    return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), bases)


def _indicators(labels):
    return (labels[:, None] == np.unique(labels)).astype(float)


def _slope(rng, n):
    kinds = rng.standard_normal(n), rng.integers(2000, 2025, n), np.exp(rng.normal(8, 1, n))
    return kinds[rng.choice(3, p=[0.6, 0.2, 0.2])].astype(float)


def factor(rng, table, name, n):
    """Crossed with the earlier factors, or else a copy, a part or a union of the last."""
    count = rng.choice([2, 3, 8, 25, n // 4, n // 2])
    labels, kind = designs.draw_levels(rng, n, count), f"factor of {count}"
    if "levels" in table and rng.random() < 0.5:
        last, kind = table["levels"], rng.choice(["copy", "part", "union"])
        labels = {"copy": last, "part": 3 * last + labels % 3, "union": last // 3}[kind]
    table[name] = table["levels"] = labels
    columns, by = _indicators(labels), None
    if rng.random() < 0.25:
        table[by := f"{name} by"] = _slope(rng, n)
        columns, kind = columns * table[by][:, None], f"{kind} with slopes"
    part = Part(name, columns, np.ones((1, columns.shape[1])))
    return terms.factor(name, by=by, name=name), part, kind


def _margin(rng, table, name, n, count):
    """A column, its options, and the modes of its splines with their penalties."""
    t, periodic = rng.random(n) ** rng.choice([1, 1, 4]), bool(rng.random() < 0.2)
    t = np.round(t * 12) / 12.5 if rng.random() < 0.2 else t
    origin, length = [(0, 1), (-12, 24), (UNIX_TIME, 3e7)][rng.integers(3)]
    table[name] = origin + length * t
    position = (table[name] - origin) / length * (count - 1)
    basis = BSpline.design_matrix(position, np.arange(-3.0, count + 3), 3).toarray()
    if periodic:
        basis = basis @ np.eye(count - 1)[np.arange(count + 2) % (count - 1)]
    vectors, values = _modes(differences(basis.shape[1:], 2, periodic))
    return (count, periodic, (origin, origin + length)), basis @ vectors, values


def smooth(rng, table, name, n):
    (count, periodic, bounds), columns, values = _margin(rng, table, name, n, rng.integers(5, 20))
    kind, by = rng.choice(["", " by level", " by number"], p=[0.6, 0.2, 0.2]), f"{name} by"
    if kind == " by level":
        table[by] = rng.permutation(np.resize(["a", "b", "c"], n))
        columns, values = _rowwise(_indicators(table[by]), columns), np.tile(values, 3)
    elif kind:
        table[by] = _slope(rng, n)
        columns = columns * table[by][:, None]
    options = {"n_knots": count, "periodic": periodic, "bounds": bounds, "name": name}
    term = terms.smooth(name, by=by if kind else None, **options)
    return term, Part(name, columns, values[None]), "periodic " * periodic + "smooth" + kind


def tensor(rng, table, name, n):
    """A few are too large for the dense core."""
    counts = [(4, 5), (7, 6), (4, 4, 4), (30, 18)][rng.choice(4, p=[0.6, 0.3, 0.05, 0.05])]
    names = [f"{name} {axis}" for axis in range(len(counts))]
    margins = [_margin(rng, table, own, n, count) for own, count in zip(names, counts, strict=True)]
    options, bases, values = zip(*margins, strict=True)
    _, periodic, bounds = zip(*options, strict=True)
    spectra = np.reshape(np.meshgrid(*values, indexing="ij"), (len(counts), -1))
    term = terms.tensor(*names, n_knots=counts, periodic=periodic, bounds=bounds, name=name)
    return term, Part(name, _rowwise(*bases), spectra), f"tensor {counts}"


def linear(rng, table, name, n):
    kind = rng.choice([designs.money, designs.prices, designs.times, designs.totals])
    columns = kind(rng, n, rng.integers(1, 5))[0]
    table |= (own := {f"{name} {j}": column for j, column in enumerate(columns.T)})
    part = Part(name, columns, np.empty((0, len(own))))
    return terms.linear(*own, name=name), part, f"linear {kind.__name__}"


def block(rng, table, name, n):
    form = rng.choice(list(FORMS))
    if rng.random() < 0.5:
        X, _, kind = draw_design(rng, n, 25)
        penalty, part = None, Part(name, X, np.ones((1, X.shape[1])))
    else:
        adjacency, kind = draw_graph(rng, rng.random((40, 2)))
        X, root = np.eye(40)[rng.integers(40, size=n)], incidence(adjacency)
        root = np.vstack([root, 0.1 * np.eye(40)[adjacency.sum(axis=1) == 0]])
        vectors, values = _modes(root)
        penalty, part = sp.csr_array(root.T @ root), Part(name, X @ vectors, values[None])
    return terms.block(FORMS[form](X), name=name, penalty=penalty), part, f"{form} {kind}"


def _effect(rng, part):
    """A draw from the term's prior, or from one that gives all its columns a like share."""
    spread = part.columns.std(axis=0)
    sizes = np.maximum(spread, 1e-3 * np.median(spread) + 1e-100)
    if len(part.spectra) and rng.random() < 0.8:
        total = part.spectra.sum(axis=0)
        sizes = np.sqrt(np.maximum(total, total[total > 0].min()))
    effect = (part.columns - part.columns.mean(axis=0)) @ (rng.standard_normal(len(sizes)) / sizes)
    strength = 10 ** rng.uniform(-0.7, 1.3) * rng.choice([0, 1, 1e2], p=[0.25, 0.7, 0.05])
    return strength * effect / (effect.std() if effect.std() > 1e-9 else np.inf)


def _additive(rng, n, weights):
    kinds, table = [factor, smooth, tensor, linear, block], {}
    chosen = [rng.choice(kinds[:2]), *rng.choice(kinds, rng.integers(1, 5), p=_SHARES)]
    drawn = [kind(rng, table, f"t{i}", n) for i, kind in enumerate(chosen)]
    listed, parts, words = zip(*drawn, strict=True)
    build = partial(mf.Additive, table, listed, weights=weights)
    return build, parts, sum(_effect(rng, part) for part in parts), True, list(words)


def _groups(rng, n, weights):
    """The columns outnumber the rows in a quarter, and some of those take the dual route."""
    p = rng.choice([n // 4, n + 20, 650], p=[0.75, 0.2, 0.05])
    (X, mean, kind), form = draw_design(rng, n, p), rng.choice(list(FORMS))
    w, count = np.ones(n) if weights is None else weights, rng.integers(2, 5)
    X = np.ascontiguousarray(X[:, np.ptp(X[w > 0], axis=0) > 0])
    labels = np.arange(X.shape[1]) * count // X.shape[1]
    labels = rng.permutation(labels) if rng.random() < 0.3 else labels
    intercept, standardize = bool(rng.random() < 0.85), bool(rng.random() < 0.25)
    squares = w @ (X - intercept * np.average(X, axis=0, weights=w)) ** 2
    factors = squares if standardize else np.ones(len(squares))
    parts = [Part(g, X[:, labels == g], factors[None, labels == g]) for g in range(count)]
    options = {"intercept": intercept, "standardize": standardize, "weights": weights}
    words = [f"{X.shape[1]} {form} columns in {count} groups", kind]
    words += ["standardize" * standardize, "no intercept" * (not intercept)]
    return (
        partial(mf.Ridge, FORMS[form](X), groups=labels, **options),
        parts,
        mean,
        intercept,
        words,
    )


def draw_kind(seed):
    rng = np.random.default_rng([seed, 2])
    family = str(rng.choice(list(FAMILIES), p=list(FAMILIES.values())))
    return family, "reml", str(rng.choice(["direct", "iterative"]))


def problem(seed):
    rng, (family, criterion, method) = np.random.default_rng(seed), draw_kind(seed)
    n = int(rng.integers(70, 220))
    weights, weighting = draw_weights(rng, n)
    draw = _additive if family == "additive" else _groups
    build, parts, mean, intercept, words = draw(rng, n, weights)
    y = draw_response(rng, mean, weights)
    mixed = Mixed(parts, np.ones(n) if weights is None else weights, y, intercept)
    known = {"seed": seed, "family": family, "criterion": criterion, "method": method}
    words = [f"{n} rows", *words, weighting]
    return SeveralProblem(
        build, y, None, words, X=mixed.M, intercept=intercept, mixed=mixed, **known
    )
