"""Change one place of a JSON value. Changing its bytes would mostly test the JSON library."""

import copy

ODD_VALUES = [
    None, True, False, 0, 1, -1, 2, 255, 2**31, 2**63, 2**64, 10**400, 0.5, -0.0, 1e39, 1e308, float("nan"),
    float("inf"), "", " ", "a", "x", "1", "NaN", "\0", "\ud800", "é\n", "~nobody", "a" * 300, [], [[]], [0],
    [None], [1, "a"], [[1], 2], [2**31, 0], [1] * 33, {}, {"": 0}, {"\ud800": 0}, {"b64": ""},
    {"b64": "/w=="}, {"b64": "*"}, {"b64": 1}, {"x": {}},
]  # fmt: skip


def _places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def changed(value, chance, others=()):
    """`others` are more values to put in, such as the words of its format."""
    root = [copy.deepcopy(value)]
    places = list(_places(root))
    (holder, key), (elsewhere, other_key) = chance.choice(places), chance.choice(places)
    kinds = [ODD_VALUES, ODD_VALUES, [elsewhere[other_key]], [[holder[key]]], others or ODD_VALUES]
    new, way = copy.deepcopy(chance.choice(chance.choice(kinds))), chance.randrange(8)
    if holder is root or way > 2:
        holder[key] = new
    elif way == 0:
        del holder[key]
    elif isinstance(holder, list):
        holder.insert(key, new)
    else:
        name = new if isinstance(new, str) else str(other_key)
        holder[name] = holder.pop(key) if way == 1 else copy.deepcopy(holder[key])
    return root[0]
