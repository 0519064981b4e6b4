"""Writes a program's data, its chains and the dataset that holds them."""

import importlib.util
from dataclasses import replace

from tests.data.programs.chains import Form, Step, add_chain, write_steps

DTYPES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float64", "bool")
HABITS = (
    *("Returning", "Returning", "InTuple", "InNamedTuple", "InDict", "Touching", "TouchingSome", "Memoising"),
    *("TwoViews", "SecondTry", "Forgiving", "SeedingEach", "SeedingGlobals", "Editing", "Aliasing", "Reporting"),
    *("Picking", "Stepping", "Fetching", "Buffering", "Wrapping", "IndexedCache", "MarkingCache", "Oversampling"),
)


def write_dataset(draft):
    kinds = {_plain: 4, _cached: 4, _smart: 1, _on_disk: 2, _by_hand: 9, _images: 3, _arrays: 1.5, _zipped: 1.5}
    kinds |= {_archived: 0.5, _joined: 2, _nested: 1.5, _streamed: 2, _streamed_by_hand: 2, _patches: 1.5}
    kinds |= {_two_by_hand: 1.5}
    dataset = draft.dice.weighted(kinds)(draft)
    if not draft.is_stream and draft.dice.chance(0.12):
        dataset = f"tu.Subset({dataset}, {draft.dice.sample(range(draft.count), draft.count - 1)})"
        draft.count -= 1
    draft.add(f"dataset = {dataset}")


def _form(dice, is_dict, dtypes=DTYPES):
    rank = dice.one_of(2, 2, 3)
    return Form(is_dict, 8 if rank == 2 else 6, rank, "float32" if dice.chance(0.6) else dice.choice(dtypes))


def _data(draft, is_dict=None, kinds=("numpy", "tensor", "meta", "files"), ragged=False):
    """Write `data`. Returns its form, and the steps that load it."""
    dice = draft.dice
    is_dict, kind = dice.chance(0.85) if is_dict is None else is_dict, dice.choice(kinds)
    if kind == "files" and dice.chance(0.5):  # they are slow
        kind = kinds[0]
    dtypes = {"files": ("uint8", "int16", "float64"), "numpy": (*DTYPES, "uint16")}.get(kind, DTYPES)
    form = _form(dice, is_dict, dtypes)
    shape, label_type = f"{draft.count}, {form.size}, {form.rank}", dice.one_of("uint8", "int16")
    if kind == "files":
        image, label = f"scans(SCANS, {shape}, '{form.dtype}')", f"scans(SCANS, {shape}, '{label_type}', classes=2)"
        form.dtype, loading = "float32", [form.step("LoadImage", "ensure_channel_first=True")]
    else:
        form.is_ragged, loading = ragged and is_dict and dice.chance(0.15), []
        rest = ", ragged=True" * form.is_ragged
        image = f"images({shape}, '{form.dtype}', '{kind}'{rest})"
        label = f"images({shape}, '{label_type}', '{kind}', classes=2{rest})"
    draft.add(f"data = records({image}, {label})" if is_dict else f"data = {image}")
    draft.has_dictionaries, one = is_dict, f"data[{dice.randrange(draft.count)}]"
    draft.edits += [f"{one} = data[0]", *[f"{one}['age'] = 0.0"] * is_dict]
    return form, loading


def _chain(draft, is_flat=True, steps_after=None, **data):
    """Write `data` and a `chain` for it. `is_flat` says that the dataset's items are the chain's results."""
    form, loading = _data(draft, ragged=is_flat, **data)
    steps = write_steps(draft, form)
    add_chain(draft, "chain", [*loading, *steps, *(steps_after(form) if steps_after else [])])
    draft.is_ragged, draft.has_flat_items = form.is_ragged, is_flat and form.is_dict


def _plain(draft):
    _chain(draft)
    return "md.Dataset(data, chain)"


def _cached(draft):
    _chain(draft)
    modes = ("", "", "cache_rate=0.5", "copy_cache=False", "as_contiguous=False", "hash_as_key=True")
    mode = draft.dice.one_of(*modes, "runtime_cache='threads'")
    if "hash" in mode:
        draft.edits.clear()
    dataset = f"md.CacheDataset(data, chain, progress=False{', ' * bool(mode)}{mode})"
    return _filled(draft, dataset) if "runtime" in mode and draft.resumable else dataset


def _smart(draft):
    _chain(draft)
    draft.seeds_itself, draft.count = True, draft.count - 2
    draft.add(f"smart = md.SmartCacheDataset(data, chain, 0.3, cache_num={draft.count}, progress=False)")
    # Its own thread runs the cached steps at any time, so those must not draw or change.
    if not (draft.persistent or draft.resumable or any("DRAWS" in line for line in draft.lines)):
        draft.add("smart.start()", "at_exit(smart.shutdown)")
        draft.upkeep.append("smart.update_cache()")
        draft.changes.clear()
        draft.edits.clear()
    return "smart"


def _on_disk(draft):
    _chain(draft)
    datasets = ["md.PersistentDataset(data, chain, FOLDER)"] * 2
    datasets += [f"md.CacheNTransDataset(data, chain, {0 if draft.explicit_boundary else 1}, FOLDER)"]
    choice = draft.dice.choice([*datasets, "md.LMDBDataset(data, chain, FOLDER, progress=False)"])
    if "LMDB" in choice and importlib.util.find_spec("lmdb") is None:
        choice = datasets[0]
    if "LMDB" in choice:  # it holds the records that it was built with, and no others
        draft.edits.clear()
    return _filled(draft, choice) if draft.workers or draft.resumable else choice


def _filled(draft, dataset):
    """Otherwise, what the cache holds would depend on which worker came first, or on where the run was stopped."""
    draft.add(f"cache = {dataset}", "chain.set_random_state(0)", "list(cache)")
    draft.edits.clear()
    return "cache"


def _by_hand(draft):
    habit = draft.dice.choice([one for one in HABITS if not (draft.resumable and one == "Memoising")])
    if habit == "Buffering":  # MONAI's batch would hold the buffer itself if no step made a copy
        _chain(draft, False, lambda form: [form.step("Flip", "0")], kinds=("numpy", "tensor"))
    else:
        _chain(draft, is_flat=False)
    if habit in ("Editing", "Aliasing") and "RandAffine" in draft.lines[-2]:  # it would not always fire
        habit = "Returning"
    is_cache = habit in ("IndexedCache", "MarkingCache", "Oversampling")
    return f"{habit}(data, chain{', progress=False' * is_cache})"


def _images(draft):
    dice = draft.dice
    form = replace(_form(dice, False), dtype="float32")
    shape, first = f"{draft.count}, {form.size}, {form.rank}", [Step("mt.EnsureChannelFirst()")]
    arguments = [f"scans(SCANS, {shape}, '{dice.one_of('int16', 'float32')}')"]
    steps = first + write_steps(draft, replace(form))
    add_chain(draft, "chain", steps)
    if dice.chance(0.1):
        draft.seeds_itself = True
        arguments += ["transform=WithMetadata(chain)", "image_only=False", "transform_with_metadata=True"]
    else:
        arguments += ["transform=chain"] + ["image_only=False"] * dice.chance(0.15)
        if dice.chance(0.4):
            add_chain(draft, "mask_chain", steps if dice.chance(0.5) else first + write_steps(draft, form, count=2))
            arguments += [f"seg_files=scans(SCANS, {shape}, 'uint8', classes=2)", "seg_transform=mask_chain"]
    if dice.chance(0.6) and not (draft.explicit_boundary and "Samples" in "".join(draft.lines)):
        labels = dice.one_of("list(range({}))", "np.linspace(60, 70, {})", "torch.eye({})")
        arguments.append(f"labels={labels.format(draft.count)}")
    return f"md.ImageDataset({', '.join(arguments)})"


def _two_chains(draft, is_dict):
    form, loading = _data(draft, is_dict)
    steps = loading + write_steps(draft, replace(form))
    add_chain(draft, "chain", steps)
    if draft.dice.chance(0.15):
        return "chain"
    others = steps if draft.dice.chance(0.6) else loading + write_steps(draft, form, count=2)
    return add_chain(draft, "mask_chain", others)


def _arrays(draft):
    second = _two_chains(draft, is_dict=False)
    rest = draft.dice.one_of("", f", data[::-1], {second}", f", data[::-1], {second}, list(range({draft.count}))")
    return f"md.ArrayDataset(data, chain{rest})"


def _zipped(draft):
    second = _two_chains(draft, is_dict=None)
    return f"md.ZipDataset([md.Dataset(data, chain), md.Dataset(data[::-1], {second})])"


def _two_by_hand(draft):
    if draft.dice.chance(0.5):
        return f"WeakAndStrong(data, chain, {_two_chains(draft, is_dict=None)})"
    form, loading = _data(draft)
    add_chain(draft, "chain", loading + write_steps(draft, form, patches=False, boundary=False))
    add_chain(draft, "second_chain", write_steps(draft, form))
    return "TwoStages(data, chain, second_chain)"


def _archived(draft):
    form, _ = _data(draft, is_dict=True, kinds=("numpy",))
    add_chain(draft, "chain", write_steps(draft, form, patches=False))
    return "md.NPZDictItemDataset(archive(FOLDER / 'data.npz', data), {key: key for key in KEYS}, chain)"


def _halves(draft, *kinds):
    """Two datasets that give items of one form, by one chain or by two equal ones."""
    form, loading = _data(draft)
    steps = loading + write_steps(draft, form)
    second = add_chain(draft, "chain", steps)
    if draft.dice.chance(0.5):
        second, draft.seeds_itself = add_chain(draft, "other_chain", steps), True
    halves = [("data[::2]", "chain"), ("data[1::2]", second)]
    return ", ".join(draft.dice.choice(kinds).format(*half) for half in halves)


def _joined(draft):
    kinds = "md.Dataset({}, {})", "md.CacheDataset({}, {}, progress=False)", "Returning({}, {})"
    return f"tu.ConcatDataset([{_halves(draft, *kinds)}])"


def _inner(draft, kinds, is_dict=None):
    """A dataset with a short chain, and the form of its items."""
    form, loading = _data(draft, is_dict)
    add_chain(draft, "inner_chain", loading + write_steps(draft, form, count=2, patches=False, boundary=False))
    draft.seeds_itself = draft.workers > 1
    return f"{draft.dice.choice(kinds)}(data, inner_chain)", form


def _nested(draft):
    inner, form = _inner(draft, ["md.Dataset", "Returning"])
    add_chain(draft, "chain", write_steps(draft, form))
    return f"{draft.dice.one_of('md.Dataset', 'md.Dataset', 'Returning')}({inner}, chain)"


def _streamed(draft):
    draft.is_stream = True
    kind = draft.dice.one_of("plain", "plain", "shuffled", "chained")
    if kind == "chained":
        return f"tu.ChainDataset([{_halves(draft, 'md.IterableDataset({}, {})', 'Streaming({}, {})')}])"
    _chain(draft)
    if kind == "plain":
        return "md.IterableDataset(data, chain)"
    draft.seeds_itself = True
    return "md.ShuffleBuffer(data, chain, buffer_size=3, seed=1)"


def _streamed_by_hand(draft):
    draft.is_stream = True
    _chain(draft, is_flat=False)
    return f"{draft.dice.one_of('Streaming', 'Shuffling', 'Reversing', 'Filtering')}(data, chain)"


def _patches(draft):
    dice = draft.dice
    draft.is_stream, draft.count = True, min(draft.count, 5)
    if dice.chance(0.3):
        inner, form = _inner(draft, ["md.Dataset"])
    else:
        inner, form = "data", _data(draft, kinds=("numpy", "tensor", "meta"))[0]
    if dice.chance(0.5):
        add_chain(draft, "chain", write_steps(draft, form, patches=False))
        return f"md.PatchDataset({inner}, twice, 2, chain)"
    form.size, form.has_classes, size = 4, False, (4,) * form.rank
    add_chain(draft, "chain", write_steps(draft, form, patches=False))
    patches = f"md.PatchIterd(KEYS, {size})" if form.is_dict else f"md.PatchIter({size})"
    return f"md.GridPatchDataset({inner}, {patches}, chain, with_coordinates={dice.chance(0.5)})"
