"""Writes the program of a seed."""

from tests.data.programs.chains import GENERATORS
from tests.data.programs.datasets import write_dataset
from tests.data.programs.draft import Dice, Draft


def write_program(seed, resumable=False):
    """Source that defines `loader`, `EPOCHS`, `before_epoch` and `after_step`. running.py has the loop around those."""
    dice = Dice(seed)
    workers = dice.weighted({0: 14, 1: 2, 2: 3, 3: 1})  # starting them takes most of the time
    persistent, explicit_boundary = bool(workers) and dice.chance(0.5), dice.chance(0.12)
    batch_size = dice.weighted({None: 1, 1: 1, 2: 1, 3: 2, 4: 7, 5: 5, 6: 3})
    draft = Draft(dice, resumable, dice.randint(7, 14), batch_size, workers, persistent, explicit_boundary)
    seeding = dice.one_of("set_determinism", "set_determinism", "seed_globals")
    draft.add(f"{seeding}({seed % 1000})")
    write_dataset(draft)
    options = _sampling(draft)
    options |= _collating(draft, options.get("batch_size", 1)) | _working(draft)
    if not dice.chance(0.5 if explicit_boundary else 0.06):
        options["device"] = "'cpu'"
        if not workers and dice.chance(0.7):  # an option has even a short chain cut, as it would be for a GPU
            options["backend"] = "'numba'"
    arguments = ", ".join(f"{name}={value}" for name, value in options.items())
    glances = [] if resumable or persistent else ["note(next(iter(loader), None))"]
    if not resumable and dice.chance(0.12):  # a second loader, which shares all objects with the first
        second = f"DataLoader(dataset, batch_size=4, collate_fn={'list' if draft.is_ragged else 'md.list_data_collate'}"
        draft.add(f"{seeding}({seed % 1000 + 2})", f"validation = {second}, device='cpu')")
        glances += ["note(list(validation))", "note(next(iter(validation)))"] * 3
    draft.add(f"{seeding}({seed % 1000 + 1})", f"loader = DataLoader(dataset, {arguments})")
    if draft.seeds_itself or (workers and seeding == "seed_globals"):
        draft.add(*(f"{chain}.set_random_state({number})" for number, chain in enumerate(draft.chains)))
    if not draft.is_stream:
        is_seeded = seeding == "set_determinism" or not workers
        glances.append("note(dataset[0])" if is_seeded and not resumable else "dataset[0]")
    _loop(draft, options, glances)
    return "\n".join(draft.lines) + "\n"


def _sampling(draft):
    dice, count, size = draft.dice, draft.count, draft.batch_size
    options = {"batch_size": size} | ({"drop_last": True} if size and size <= count and dice.chance(0.2) else {})
    generator = {"generator": "torch.Generator().manual_seed(7)"} if dice.chance(0.2) else {}
    if draft.is_stream:
        return options | generator
    drawing = f"DrawingSampler({count}, {None if draft.resumable else dice.one_of(None, *GENERATORS)!r})"
    samplers = [
        drawing,
        f"tu.WeightedRandomSampler(range(1, {count + 1}), {count})",
        f"tu.RandomSampler(dataset, replacement=True, num_samples={count + 3})",
        f"tu.SubsetRandomSampler(range({count}), torch.Generator().manual_seed(3))",
        "tu.DistributedSampler(dataset, 1, 0)",
    ]
    kind = dice.weighted({"in order": 2, "shuffle": 5, "sampler": 3, "batch_sampler": 1})
    if kind == "batch_sampler":
        batches = f"tu.BatchSampler({dice.choice(samplers[:-1])}, 4, False)"
        return {"batch_sampler": dice.one_of(batches, f"GrowingBatches({count})")} | generator
    if kind == "sampler":
        options["sampler"] = dice.choice(samplers)
        draft.upkeep += ["loader.sampler.set_epoch(epoch)"] * ("Distributed" in options["sampler"])
    return options | ({"shuffle": True} if kind == "shuffle" else {}) | generator


def _collating(draft, batch_size):
    dice = draft.dice
    if batch_size is None:  # the function gets one item
        return {"collate_fn": dice.one_of("None", "md.utils.no_collation", "copied")}
    functions = {"md.utils.no_collation": 1} | ({"md.pad_list_data_collate": 2} if draft.has_flat_items else {})
    if not draft.is_ragged:
        functions |= {"": 14, "tu.default_collate": 2, "collate_with_size": 1, "collate_reversed": 1}
        generator = dice.choice(GENERATORS)
        is_apart = draft.explicit_boundary and draft.workers and generator in "".join(draft.lines)
        functions |= {} if is_apart else {f"DrawingCollate('{generator}')": 1.5}
        functions |= {} if draft.workers or draft.resumable else {"CountingCollate()": 1}
    function = dice.weighted(functions)
    return {"collate_fn": function} if function else {}


def _working(draft):
    dice = draft.dice
    if not draft.workers:
        return {}
    options = {"num_workers": draft.workers} | ({"persistent_workers": True} if draft.persistent else {})
    options |= {"prefetch_factor": dice.one_of(1, 3)} if dice.chance(0.15) else {}
    if draft.seeds_itself or dice.chance(0.2):
        body = ["md.worker_init_fn(worker)"]
        if draft.seeds_itself or dice.chance(0.4):
            seed = dice.one_of("worker", "torch.initial_seed() % 1000")
            body += [f"{chain}.set_random_state({seed} + {10 * k})" for k, chain in enumerate(draft.chains)]
        body += ["np.random.seed(worker)"] * dice.chance(0.3)
        body += [f"if worker == 0: {dice.choice(draft.changes)}"] if draft.changes and dice.chance(0.3) else []
        draft.add(*_function("start_worker(worker)", body))
        options["worker_init_fn"] = "start_worker"
    return options


def _loop(draft, options, glances):
    dice = draft.dice
    epochs = dice.one_of(2, 2, 3)
    between, within = list(draft.upkeep), []
    may_interfere = not (draft.resumable and draft.is_stream)
    for _ in range(dice.one_of(0, 1, 1, 2, 2, 3)):
        is_within = dice.chance(0.6) and may_interfere
        action = dice.choice([*_changes(draft, is_within), *glances])
        epoch, step = dice.randrange(epochs), dice.randrange(2)
        when = f"(epoch, step) == ({epoch}, {step})" if is_within else f"epoch == {epoch}"
        (within if is_within else between).append(f"if {when}: {action}" if dice.chance(0.85) else action)
    if may_interfere:
        within += [f"note(DRAWS['{name}']())" for name in GENERATORS if dice.chance(0.4)]
    if options.get("batch_size", 1) and "no_collation" not in options.get("collate_fn", "") and dice.chance(0.15):
        within.append("scribble(batch)")
    if dice.chance(0.25):
        within.append(f"return (epoch, step) == ({dice.randrange(epochs - 1)}, {dice.randrange(2)})  # a break")
    draft.add(f"EPOCHS = {epochs}", *_function("before_epoch(epoch)", between))
    draft.add(*_function("after_step(epoch, step, batch)", within))


def _changes(draft, is_within):
    """What the loop may change."""
    dice = draft.dice
    actions = [f"{dice.choice(draft.chains)}.set_random_state({dice.randrange(100)})"]
    actions += ["torch.manual_seed(5)"] if dice.chance(0.3) else []
    if draft.changes and not (draft.resumable and (draft.persistent or (draft.workers and is_within))):
        actions += [dice.choice(draft.changes)] * 2
    if draft.edits and not (draft.resumable or draft.persistent):
        actions.append(dice.choice(draft.edits))
    return actions


def _function(signature, body):
    return ["", f"def {signature}:", *(f"    {line}" for line in body or ["pass"]), ""]
