"""Running a model on one route."""


class Routed:
    """A model whose every call names a `method`, and whose results must have come by it."""

    def __init__(self, model, method, expected=None):
        self.model, self.method, self.shape = model, method, model.shape
        self.expected = expected or method

    def _checked(self, result):
        assert result.method.startswith(self.expected)
        assert not result.method.endswith("lam by a direct search")
        return result

    def fit(self, *args, **options):
        return self._checked(self.model.fit(*args, method=self.method, **options))

    def path(self, *args, **options):
        return self._checked(self.model.path(*args, method=self.method, **options))

    def smoother(self, *args, **options):
        return self.model.smoother(*args, method=self.method, **options)
