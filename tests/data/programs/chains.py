"""Writes chains. Each step fits what the steps before it leave."""

from dataclasses import dataclass, replace
from typing import NamedTuple

GENERATORS = ("torch", "numpy", "random")


class Step(NamedTuple):
    source: str
    change: str | None = None  # an assignment to one of its attributes


@dataclass
class Form:
    """What a sample is like at some point of a chain."""

    is_dict: bool
    size: int
    rank: int
    dtype: str
    is_ragged: bool = False
    has_patches: bool = False
    has_classes: bool = True  # the label has not been blended or cropped

    def step(self, name, arguments="", keys="KEYS", change=None):
        """A transform of MONAI's, in its dictionary or array form."""
        arguments = ", ".join(filter(None, [keys if self.is_dict else "", arguments]))
        return Step(f"mt.{name}{'d' * self.is_dict}({arguments})", change)

    def on_image(self, name, arguments="", change=None):
        return self.step(name, arguments, '"image"', change)


def write_steps(draft, form, *, count=None, patches=True, boundary=True):
    """The steps of a chain, which `form` follows."""
    dice, first_form = draft.dice, replace(form)
    if count is None:  # without workers, a few steps on a small batch are left whole
        count = dice.randint(2, 5) if draft.workers else min(16 // (draft.batch_size or 4) + dice.randint(0, 2), 7)
    kinds = {_moving: 5, _shading: 4, _cropping: 1.5, _warping: 1.5, _converting: 1, _nesting: 1}
    kinds |= {_patching: 0.7} if patches else {}
    steps = [dice.weighted(kinds)(dice, form) for _ in range(count)]
    copy_at = dice.randint(0, min(2, count)) if boundary and draft.explicit_boundary else None
    if copy_at is not None:
        steps.insert(copy_at, Step("CopyToDeviced(KEYS, 'cpu')" if form.is_dict else "CopyToDevice('cpu')"))
    last = copy_at if copy_at is not None and (draft.workers or draft.is_stream) else len(steps)
    for _ in range(dice.one_of(0, 0, 0, 1, 1, 2)):
        place = dice.randint(0, last) if dice.chance(0.4) else 0
        steps[place:place] = _users(dice, first_form)
    return steps


def add_chain(draft, name, steps):
    names = [f"{name}_{number}" for number in range(len(steps))]
    for step_name, step in zip(names, steps, strict=True):
        draft.add(f"{step_name} = {step.source}")
        draft.changes += [f"{step_name}.{step.change}"] if step.change else []
    kind = draft.dice.weighted({"mt.Compose": 6, "Compose": 1})  # the second is of the library whose loader runs
    draft.add(f"{name} = {kind}([{', '.join(names)}])")
    flip = "mt.Flipd(KEYS, 1)" if draft.has_dictionaries else "mt.Flip(1)"
    draft.changes.append(f"{name}.transforms += ({flip},)")
    draft.chains.append(name)
    return name


def _moving(dice, form):
    axis = dice.randrange(form.rank)
    return dice.one_of(
        form.step("RandFlip", f"0.5, {axis}", change="prob = 1.0"),
        form.step("RandRotate90", "0.7", change="max_k = 1"),
        form.step("RandAxisFlip", "0.6", change="prob = 0.1"),
        form.step("Flip", f"{axis}", change=f"{'flipper.' * form.is_dict}spatial_axis = {(axis + 1) % form.rank}"),
    )


def _shading(dice, form):
    if form.dtype == "bool":
        return _moving(dice, form)
    steps = [
        form.on_image("RandShiftIntensity", "(1, 9), prob=0.8", "prob = 0.3"),
        form.on_image("ShiftIntensity", "2", f"{'shifter.' * form.is_dict}offset = 3"),
    ]
    if form.dtype == "float32":
        steps += [
            form.on_image("RandScaleIntensity", "0.3, prob=0.8", "prob = 0.3"),
            form.on_image("RandAdjustContrast", "0.6, (1, 2)", "prob = 1.0"),
            form.on_image("RandGaussianSmooth", "prob=0.4", "prob = 0.0"),
            form.on_image("ScaleIntensityRange", "0, 30, 0, 20, clip=True"),
            form.on_image(dice.one_of("Lambda", "RandLambda"), "lambda image: image * 0.5 + 1"),
        ]
    return dice.choice(steps)


def _cropping(dice, form):
    form.size, form.is_ragged, form.has_classes = max(form.size - dice.randint(1, 2), 4), False, False
    return dice.one_of(
        form.step("RandSpatialCrop", f"{form.size}"),
        form.step("RandSpatialCrop", f"{form.size}"),
        form.step("CenterSpatialCrop", f"{form.size}"),
        form.step("ResizeWithPadOrCrop", f"{form.size}"),
    )


def _patching(dice, form):
    if form.has_patches:
        return _moving(dice, form)
    by_label = form.is_dict and form.has_classes and dice.chance(0.6)
    form.size, form.is_ragged, form.has_classes, form.has_patches = 4, False, False, True
    if by_label:
        return form.step("RandCropByPosNegLabel", '"label", 4, num_samples=2, image_key="image", image_threshold=-1e9')
    return form.step("RandSpatialCropSamples", "4, 2")


def _warping(dice, form):
    """Labels are blended too, since the nearest neighbour of a point halfway between two is a matter of rounding."""
    if form.dtype != "float32":
        return _converting(dice, form)
    form.has_classes = False
    return dice.one_of(
        form.step("RandRotate", "0.4, prob=0.6, mode='bilinear'", change="prob = 1.0"),
        form.step("RandZoom", f"0.6, 1.0, 1.4, mode='{'bilinear' if form.rank == 2 else 'trilinear'}'"),
        form.step("RandAffine", "prob=1.0, rotate_range=0.3, translate_range=1, mode='bilinear'"),
    )


def _converting(dice, form):
    if dice.chance(0.3):
        return dice.one_of(form.step("EnsureType"), form.step("ToTensor"), form.step("ToNumpy"))
    form.dtype = "float32"
    return form.step("EnsureType", "dtype=torch.float32")


def _nesting(dice, form):
    """Each inner step gives a MetaTensor of the dtype that it got, so that a batch can be collated."""
    kind = dice.one_of("Compose", "OneOf", "RandomOrder", "SomeOf")
    inner = ", ".join(_moving(dice, form).source for _ in range(2))
    return Step(f"mt.{kind}([{inner}]{', num_transforms=(1, 2)' * (kind == 'SomeOf')})")


def _users(dice, form):
    generator = dice.choice(GENERATORS)
    drawing_lambda = form.on_image("Lambda", f"lambda image: marked(image, DRAWS['{generator}']())")
    return dice.one_of(
        [Step("OwnDraw(0.8)", "prob = 0.4")],
        [Step(f"GlobalDraw('{generator}')")],
        [drawing_lambda] if form.dtype != "uint16" else [],  # it would make a uint16 tensor, which torch cannot add to
        [Step("Counting()", "calls = 50")],
        [Step("Marking()", "number = 0.5")],
        [Step("copied"), Step("write_in_place")],
    )
