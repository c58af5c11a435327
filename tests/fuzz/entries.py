"""Damages a mutant's cache entry, and loads the mutant again."""

import ortpy


def flip_a_bit(rng, data):
    # The header and the plan's text come first, and would be lost among the weights.
    at = rng.randrange(min(len(data), rng.choice([56, 300, 2000, len(data)])))
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def cut_short(rng, data):
    return data[: rng.randrange(len(data))]


def zero_a_page(rng, data):
    at = rng.randrange(len(data))
    return data[:at] + bytes(len(data[at : at + 4096])) + data[at + 4096 :]


def insert_bytes(rng, data):
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.randbytes(rng.choice([1, 64])) + data[at:]


DAMAGES = [flip_a_bit] * 5 + [cut_short, zero_a_page, insert_bytes]


def load_past_a_damaged_entry(mutant, source, options, folder):
    """The model has loaded once, so the cache may not make it fail, nor keep the damage."""
    options.cache_dir = folder
    try:
        session = ortpy.InferenceSession(source, options)
        if not (name := session._cache_entry):
            return session
        del session
        damaged = mutant.pick(DAMAGES)(mutant.rng, whole := (folder / name).read_bytes())
        (folder / name).unlink()
        (folder / name).write_bytes(damaged)
        session = ortpy.InferenceSession(source, options)
    except ortpy.Fail as error:
        raise AssertionError("it loads only without the cache") from error
    assert damaged == whole or (folder / name).read_bytes() != damaged, "a damaged entry was used"
    (folder / name).unlink()
    return session
