"""From a seed to chains and batches. The seed picks one of `FEATURES` in turn, and others join it by chance."""

import itertools
import random
from dataclasses import dataclass, replace

from tests.parity.fuzz import samples
from tests.parity.fuzz.functions import GLOBAL_GENERATORS
from tests.parity.fuzz.steps import DENSE, PATCHES, Source, Writer

FEATURES = (
    "few samples",  # and sides of up to 1025. All other cases have 5 to 20 small samples.
    "mixed gates",
    "mixed sizes",
    "mixed dtypes",
    "mixed channels",
    "mixed containers",
    "mixed keys",
    "collated input",
    "shared transform",
    "shared generator",
    "user function",
    "user state",
    "global generator",
    "earlier draw",
    "choice after patches",
)
_UNCOLLATABLE = {"mixed sizes", "mixed dtypes", "mixed channels", "mixed containers", "mixed keys"}
# Where a transform's array form and its dictionary form keep the last draw.
_DRAWS = {
    "RandFlip": ("_do_transform", "_do_transform"),
    "RandAxisFlip": ("_axis", "flipper._axis"),
    "RandRotate90": ("_rand_k", "_rand_k"),
    "RandRotate": ("x", "rand_rotate.x"),
    "RandZoom": ("_zoom", "rand_zoom._zoom"),
    "RandScaleIntensity": ("factor", "scaler.factor"),
}


@dataclass(frozen=True)
class Case:
    """A chain as source text, and for each sample a `samples.Image` by key."""

    seed: int
    steps: tuple
    samples: tuple
    array_form: bool = False
    collated: bool = False

    def mentions(self, *words):
        return any(word in step for word in words for step in self.steps)

    def __str__(self):
        form = f"seed {self.seed}, {'collated' if self.collated else 'a list'}"
        return "\n    ".join([form, *self.steps, *map(str, self.samples)])


def feature_of(seed):
    return FEATURES[seed % len(FEATURES)]


def candidates(seed):
    """Endless cases with the seed's feature. MONAI cannot run them all."""
    for attempt in itertools.count():
        rng = random.Random(f"{seed} {attempt}")
        features = {feature_of(seed)} | {name for name in FEATURES[1:] if rng.random() < 0.06}
        if features & _UNCOLLATABLE and "collated input" in features:
            features -= _UNCOLLATABLE if feature_of(seed) == "collated input" else {"collated input"}
        array_form = "mixed keys" not in features and rng.random() < 0.15
        count = rng.choice([2, 3] if "mixed keys" in features else [1, 2, 2, 3, 3, 4])
        keys = ["image"] if array_form else ["image", "label", "extra", "more"][:count]
        probs = (1.0, 1.0, 1.0, 0.5, 0.5, 0.0) if "few samples" in features else (1.0, 0.8, 0.5, 0.5, 0.3)
        allow_missing = "mixed keys" in features or rng.random() < 0.15
        writer = Writer(rng, rng.choice([2, 3]), None if array_form else keys, probs, allow_missing)
        rows = _samples(writer, keys, features)
        case = Case(seed, _steps(writer, keys, features), rows, array_form, "collated input" in features)
        yield case
        one_size = writer.call("ResizeWithPadOrCrop", writer.keys, spatial_size=writer.per_axis(2, 14))
        yield replace(case, steps=(*case.steps, one_size))


def _size(w, few):
    sides = w.pick([1, 2, 3, 4, 5], [1, 7, 8, 9, 16, 17], [5, 6, 9, 12, 15], [8, 11, 16, 21] if few else [4, 6, 7, 10])
    size = [w.pick(*sides) for _ in range(w.rank)]
    if w.flag(0.25):
        return [size[0]] * w.rank
    if few and w.flag():
        size[w.rng.randrange(w.rank)] = w.pick(31, 32, 33, 63, 64, 65, 130, 257, 1025 if w.rank == 2 else 40)
    return size


def _samples(w, keys, features):
    few = "few samples" in features
    size, channels = _size(w, few), w.pick(1, 1, 2, 3, 5)
    count = w.rng.randint(1, 3) if few else w.pick(5, 5, 6, 7, 8, 9, w.rng.randint(10, 20))
    # A few values of whatever varies, so that samples of one kind recur with others between them.
    sizes = [size] + [[side + w.rng.randint(0, 3) for side in size] for _ in range(3 * ("mixed sizes" in features))]
    dtypes = {key: w.rng.sample(samples.DTYPES, 3 if "mixed dtypes" in features else 1) for key in keys}
    containers = {key: w.pick(*samples.CONTAINERS) for key in keys}
    depths = {key: channels if w.flag(0.8) or "mixed keys" in features else w.pick(1, 2, 4) for key in keys}

    def image(key, size):
        depth = w.pick(1, 2, 3) if "mixed channels" in features else depths[key]
        container = w.pick("MetaTensor", "tensor", "array") if "mixed containers" in features else containers[key]
        layout = w.pick(*(samples.ARRAY_LAYOUTS if container == "array" else samples.TENSOR_LAYOUTS))
        return samples.Image((1 if key == "label" else depth, *size), w.pick(*dtypes[key]), container, layout)

    def sample():
        size = w.pick(*sizes)
        return {key: image(key, size) for key in (keys[:-1] if "mixed keys" in features and w.flag() else keys)}

    return tuple(sample() for _ in range(count))


def _steps(w, keys, features):
    steps = []
    if "choice after patches" in features:
        steps.append(w.transform(w.pick(*(name for name in w.names(patches=True) if name in PATCHES))))
        steps.append(w.container(w.pick("OneOf", "SomeOf", "RandomOrder")))
    lengths = (1, 2, 2, 3, 3, 4, 5, 7) if features & {"few samples", "mixed gates"} else (1, 2, 2, 3)
    # The groups that `_related_steps` writes keep their order, among ordinary steps.
    for step in _related_steps(w, features):
        steps += [w.step() for _ in range(w.flag(0.3))] + [step()]
    steps += [w.step() for _ in range(w.pick(*lengths) - bool(steps))]
    if "mixed channels" in features:
        by_function = w.call("Lambda", w.keys, func=Source("first_channel"))
        steps.append(w.pick(by_function, w.call("AsDiscrete", w.keys, argmax=True)))
    if "mixed keys" in features:
        steps.append(w.pick(f"DeleteItemsd({keys[-1]!r})", f"fill_in({keys[-1]!r})"))
    return tuple(steps)


def _related_steps(w, features):
    """Functions that each write a step. Steps name what they share with `:=`."""

    def random_step():
        if w.flag(0.15):
            return f"{w.pick('OneOf', 'SomeOf', 'RandomOrder')}([{random_step()}, {random_step()}])"
        return w.transform(w.pick(*(name for name in w.names() if name.startswith("Rand") and name not in DENSE)))

    def user(function):
        if w.flag():
            return w.call("Lambda", ["image"], func=Source(function))
        return f"on_image({function})" if w.keys else function

    if features & {"mixed gates", "user function"}:
        yield random_step
    if "shared transform" in features:
        yield lambda: f"(twice := {random_step()})"
        yield lambda: w.pick("twice", "twice", "Compose([twice])", f"OneOf([twice, {random_step()}])")
    if "shared generator" in features:
        yield from [lambda: f"with_shared_generator({random_step()})"] * w.pick(2, 2, 3)
    if "user function" in features:
        yield lambda: user(w.pick("double_in_place", "add_history"))
    if "user state" in features:
        yield from [lambda: user("(counter := AddCallCount())"), random_step, lambda: user("counter")]
    if "global generator" in features:
        function = f"add_global_draw({w.pick(*GLOBAL_GENERATORS)!r})"
        yield from [lambda: user(function), random_step, lambda: user(function)]
    if "earlier draw" in features:
        name = w.pick(*_DRAWS)
        yield lambda: f"(earlier := {w.transform(name)})"
        yield lambda: user(f"add_draw_of(earlier, {_DRAWS[name][bool(w.keys)]!r})")
