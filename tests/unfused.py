"""A way to make `Lambda` fall back, for the tests of steps that do."""


class Unfused:
    """Calls `function`. An object may have state, so it is called for each sample."""

    def __init__(self, function):
        self.function = function

    def __call__(self, image):
        return self.function(image)
