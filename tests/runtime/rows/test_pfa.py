"""PFA documents. The expected values follow the 0.8.1 specification."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml
from support import ROOT, SHARED, error_line, need, serve

from haizen.core.errors import BadInput, ModelError, SetupError
from haizen.runtime.rows.pfa import Engine, load_pfa, scope
from haizen.runtime.rows.pfa.library.signatures import LIBRARY

SAMPLE = SHARED / "data/formats/pfa/simple_tree.pfa"
SAMPLE_ROWS = {
    "yes-yes": (1, 7, "whatever"),
    "yes-no": (1, 0, "whatever"),
    "no-yes": (15, 7, "TEST"),
    "no-no": (15, 7, "ZEST"),
}
NAN, INF = math.nan, math.inf


def array(items):
    return {"type": "array", "items": items}


def mapping(values):
    return {"type": "map", "values": values}


def record(name, /, **fields):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": key, "type": each} for key, each in fields.items()],
    }


def enum(name, *symbols):
    return {"type": "enum", "name": name, "symbols": list(symbols)}


def function(gives, body, **parameters):
    return {"params": [{name: type_} for name, type_ in parameters.items()], "ret": gives, "do": body}


def document(output, *action, input="null", **rest):
    return {"input": input, "output": output, "action": list(action), **rest}


def as_json(text):
    """YAML's flow style, which spares the quotes."""
    return yaml.safe_load(text) if isinstance(text, str) else text


DOUBLES, INTS, MAYBE_INT = array("double"), array("int"), ["null", "int"]
CELLS = {
    "ints": {"type": INTS, "init": [3, 1, 3, 2]},
    "none": {"type": INTS, "init": []},
    "reals": {"type": DOUBLES, "init": [1, 2, 4, 5]},
    "gaps": {"type": array(["null", "double"]), "init": [{"double": 4}, None, {"double": 8}, None]},
    "flags": {"type": array("boolean"), "init": [True, True, False, False]},
    "marks": {"type": array("boolean"), "init": [True, False, False, True]},
    "votes": {"type": mapping("int"), "init": {"c": 2, "b": 2, "a": 1}},
    "absent": {"type": MAYBE_INT, "init": None},
    "present": {"type": MAYBE_INT, "init": {"int": 4}},
    "either": {"type": ["int", "string", "null"], "init": {"string": "hi"}},
    "size": {"type": enum("Size", "small", "large"), "init": "large"},
    "point": {"type": record("Point", x="int", tags=mapping(INTS)), "init": {"x": 1, "tags": {"k": [5, 6]}}},
}
FUNCTIONS = {
    "small": function("int", {"+": ["x", 1]}, x="int"),
    "large": function("double", {"*": ["x", 10]}, x="double"),
    "less": function("int", {"-": ["x", "y"]}, x="int", y="int"),
    "odd": function("boolean", {"==": [{"%": ["x", 2]}, 1]}, x="int"),
    "fib": function(
        "int",
        as_json("{if: {'<': [n, 2]}, then: n, else: {+: [{u.fib: {'-': [n, 1]}}, {u.fib: {'-': [n, 2]}}]}}"),
        n="int",
    ),
    "endless": function("int", {"u.endless": []}),
}


def evaluating(output, action):
    """Every cell is also a symbol of its name."""
    action = as_json(action)
    body = action if isinstance(action, list) else [action]
    symbols = {"let": {name: {"cell": name} for name in CELLS}}
    pools = {"ages": {"type": "int", "init": {"ann": 41}}}
    return document(output, symbols, *body, cells=CELLS, fcns=FUNCTIONS, pools=pools, name="demo", version=3)


ANSWERS = [
    ("{+: [2147483647, {long: 1}]}", "long", 2**31),
    ("{+: [{float: 0.1}, {float: 0.2}]}", "double", float(np.float32(0.1) + np.float32(0.2))),
    ("{+: [{float: 0.1}, 0.2]}", "double", float(np.float32(0.1)) + 0.2),
    ("{+: [16777217, {float: 0}]}", "float", 16777216.0),
    ("{'*': [{float: 3.0e+38}, 2]}", "float", INF),
    ("{/: [7, 2]}", "double", 3.5),
    ("{/: [-1, 0]}", "double", -INF),
    ("{/: [0, 0]}", "double", NAN),
    ("{//: [-7, 2]}", "int", -4),
    ("{//: [9007199254740993, 1]}", "long", 9007199254740993),
    ("{'%': [-7, 3]}", "int", 2),
    ("{'%%': [-7, 3]}", "int", -1),
    ("{'%%': [7.5, -2]}", "double", 1.5),
    ("{'%': [1.0, 0]}", "double", NAN),
    ("{'**': [{long: 3}, 39]}", "long", 3**39),
    ("{'**': [2, -1]}", "int", 0),
    ("{'**': [-8.0, 0.5]}", "double", NAN),
    ("{'**': [-10.0, 401]}", "double", -INF),
    ("{'==': [1, 1.0]}", "boolean", True),
    ("{'>': [{/: [0, 0]}, {/: [1, 0]}]}", "boolean", True),
    ("{'<': [{type: Size, value: small}, size]}", "boolean", True),
    ("{cmp: [ints, reals]}", "int", 1),
    ("{'==': [present, 4]}", "boolean", True),
    ("{max: [2, 1.5]}", "double", 2.0),
    ("{'&&': [false, {'==': [ints.9, 0]}]}", "boolean", False),
    ("{'&&&': [null, false]}", ["null", "boolean"], {"boolean": False}),
    ("{'|||': [null, false]}", ["null", "boolean"], None),
    ("{^: [6, {'~': 3}]}", "int", -6),
    ("{m.ln: 0}", "double", -INF),
    ("{m.sqrt: -1}", "double", NAN),
    ("{m.sinh: -1000}", "double", -INF),
    ("{m.log: [8, 2]}", "double", 3.0),
    ("{m.round: -2.5}", "long", -2),
    ("{m.rint: 2.5}", "double", 2.0),
    ("{m.link.logit: -1000}", "double", 0.0),
    ("{m.link.probit: 1.959963984540054}", "double", 0.975),
    ("{m.link.cloglog: 0}", "double", 1 - 1 / math.e),
    ("{m.link.softplus: 1000}", "double", 1000.0),
    ("{m.link.softmax: {new: [1000, 1000], type: {type: array, items: int}}}", DOUBLES, [0.5, 0.5]),
    ("{m.link.relu: votes}", mapping("double"), {"c": 2.0, "b": 2.0, "a": 1.0}),
    ("{cast.int: 2.5}", "int", 3),
    ("{cast.float: 0.1}", "double", float(np.float32(0.1))),
    ("{cast.fanoutDouble: size}", DOUBLES, [0.0, 1.0]),
    ("{cast.fanoutInt: [7, 0, 2, true]}", INTS, [0, 0, 1]),
    ("{enum.toInt: size}", "int", 1),
    ("{impute.defaultOnNull: [absent, 0.5]}", "double", 0.5),
    ("{impute.defaultOnNull: [present, 0.5]}", "double", 4.0),
    ("{impute.errorOnNull: either}", ["string", "long"], {"string": "hi"}),
    ("{impute.defaultOnNonNum: [{m.ln: 0}, 9]}", "double", 9.0),
    ("{s.join: [{s.split: [{s.upper: [[a-b]]}, ['-']]}, {s.int: 7}]}", "string", "A7B"),
    ("{s.substr: [[model], -3, 99]}", "string", "del"),
    ("{a.argmax: ints}", "int", 0),
    ("{a.argminN: [ints, 3]}", INTS, [1, 3, 0]),
    ("{a.count: [ints, 3]}", "int", 2),
    ("{a.index: [ints, {a.subseq: [ints, 2, 4]}]}", "int", 2),
    ("{a.contains: [none, {fcn: u.odd}]}", "boolean", False),
    ("{a.append: [ints, 0.5]}", DOUBLES, [3.0, 1.0, 3.0, 2.0, 0.5]),
    ("{a.replace: [ints, -1, 9]}", INTS, [3, 1, 3, 9]),
    ("{a.product: ints}", "int", 18),
    ("{a.mean: none}", "double", NAN),
    ("{a.median: reals}", "double", 3.0),
    ("{a.median: ints}", "int", 2),
    ("{a.mode: ints}", "int", 3),
    ("{a.logsumexp: reals}", "double", math.log(sum(map(math.exp, (1, 2, 4, 5))))),
    ("{a.map: [ints, {fcn: u.large}]}", DOUBLES, [30.0, 10.0, 30.0, 20.0]),
    ("{a.map: [ints, {fcn: u.less, fill: {x: ints.3}}]}", INTS, [-1, 1, -1, 0]),
    ("{a.map: [reals, {fcn: m.log, fill: {base: 2}}]}", DOUBLES, [0.0, 1.0, 2.0, math.log2(5)]),
    ("[{let: {x: 9}}, {a.map: [ints, {fcn: u.less, fill: {y: x}}]}]", INTS, [-6, -8, -6, -7]),
    ("{a.filter: [ints, {params: [{x: int}], ret: boolean, do: {'<': [x, ints.0]}}]}", INTS, [1, 2]),
    (
        "{a.filterMap: [ints, {params: [{x: int}], ret: [int, 'null'], do: {try: {//: [6, "
        "{'-': [x, 1]}]}}}]}",
        INTS,
        [3, 3, 6],
    ),
    ("{a.fold: [ints, 10, {fcn: u.less}]}", "int", 1),
    ("{a.zipmap: [ints, {a.reverse: ints}, {fcn: u.less}]}", INTS, [1, -2, 2, -1]),
    ("{map.argmax: votes}", "string", "b"),
    ("{map.map: [{map.remove: [votes, [c]]}, {fcn: u.small}]}", mapping("int"), {"b": 3, "a": 2}),
    ("{la.sub: [{la.scale: [reals, 2]}, ints]}", DOUBLES, [-1.0, 3.0, 5.0, 8.0]),
    ("{metric.euclidean: [{fcn: metric.absDiff}, gaps, reals]}", "double", math.sqrt(50)),
    ("{metric.taxicab: [{fcn: metric.absDiff}, gaps, ints, reals]}", "double", 6 * 12 / 5),
    ("{metric.chebyshev: [{fcn: metric.absDiff}, ints, reals]}", "double", 3.0),
    ("{metric.minkowski: [{fcn: metric.absDiff}, ints, reals, 3]}", "double", 37 ** (1 / 3)),
    ("{metric.jaccard: [flags, marks]}", "double", 1 / 3),
    ("{metric.tanimoto: [flags, marks]}", "double", 1 / 3),
    ("{u.fib: 10}", "int", 55),
    ("{call: size, args: [2]}", "double", 20.0),
    ("[{let: {x: 1, y: 2}}, {set: {x: y, y: x}}, {u.less: [x, y]}]", "int", 1),
    ("{if: true, then: 1, else: 2.5}", "double", 1.0),
    ("{if: false, then: 1, else: [[a]]}", ["string", "long"], {"string": "a"}),
    ("{if: true, then: 1}", "null", None),
    ("{cond: [{if: false, then: {error: no way}}, {if: true, then: 2}], else: 3}", "int", 2),
    ("{ifnotnull: {x: present, y: absent}, then: x, else: -1}", "int", -1),
    ("{ifnotnull: {x: either}, then: x, else: 0}", ["int", "string"], {"string": "hi"}),
    (
        "{cast: either, cases: [{as: int, named: x, do: x}, {as: string, named: x, do: {s.len: x}}, "
        "{as: 'null', named: x, do: 0}]}",
        "int",
        2,
    ),
    ("{cast: either, cases: [{as: int, named: x, do: x}], partial: true}", "null", None),
    ("{upcast: present, as: [string, double, 'null']}", ["null", "double", "string"], {"double": 4.0}),
    (
        "[{let: {n: 0}}, "
        "{for: {i: 0}, while: {'<': [i, 4]}, step: {i: {+: [i, 1]}}, do: {set: {n: {+: [n, i]}}}}, n]",
        "int",
        6,
    ),
    ("[{let: {n: 0.0}}, {foreach: x, in: ints, do: {set: {n: {+: [n, x]}}}}, n]", "double", 9.0),
    ("[{let: {n: 0}}, {forkey: k, forval: v, in: votes, do: {set: {n: {+: [n, v]}}}}, n]", "int", 5),
    (
        "[{let: {n: 0}}, {do: {set: {n: {+: [n, 1]}}}, until: true}, "
        "{while: {u.odd: n}, do: {set: {n: 8}}}, n]",
        "int",
        8,
    ),
    ("[point.tags.k.1]", "int", 6),
    ("{cell: point, path: [[tags], {s.lower: [[K]]}, 0]}", "int", 5),
    ("{pool: ages, path: [[ann]]}", "int", 41),
    (
        "[{let: {p: {attr: point, path: [[tags], [k], 1], to: {fcn: u.small}}}}, "
        "{a.concat: [p.tags.k, point.tags.k]}]",
        INTS,
        [5, 7, 5, 6],
    ),
    (
        "{new: {b: 1, a: null}, type: {type: map, values: [double, 'null']}}",
        mapping(["null", "double"]),
        {"b": {"double": 1.0}, "a": None},
    ),
    ("[{doc: a remark}, {log: [ints]}, {s.concat: [name, {s.int: version}]}]", "string", "demo3"),
    ("{base64: /wA=}", "bytes", "\xff\0"),
]


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == (
            pytest.approx(expected, rel=1e-13, nan_ok=True) if isinstance(expected, float) else expected
        )


@pytest.mark.parametrize(("action", "output", "expected"), ANSWERS, ids=[case[0] for case in ANSWERS])
def test_an_expression(action, output, expected):
    assert_same(Engine(evaluating(output, action)).score(None), expected)


FAILURES = {
    "{+: [2147483647, 1]}": "failed in +: int overflow",
    "{'*': [4294967296, 4294967296]}": "long overflow",
    "{u-: -2147483648}": "int overflow",
    "{//: [-2147483648, -1]}": "int overflow",
    "{'**': [7, 2000000000]}": "int overflow",
    "{'%': [1, 0]}": "integer division by zero",
    "{cast.int: {/: [0, 0]}}": "int overflow",
    "{attr: ints, path: [-1]}": "array index not found: -1",
    "{pool: ages, path: [[bob]]}": "map key not found: 'bob'",
    "{a.max: none}": "failed in a.max: empty array",
    "{impute.errorOnNull: absent}": "encountered null",
    "{metric.simpleEuclidean: [reals, none]}": "dimensions of vectors do not match",
    "{error: too old, code: -3}": "too old (code -3)",
    "[{try: {u.endless: []}}, 0]": "call each other too deeply",
    "[{try: {while: true, do: 1}}, 0]": "took 5,000 loop turns and calls",
    "{u.fib: 40}": "took 5,000 loop turns and calls",
    "[{let: {s: [ab]}}, {while: true, do: {set: {s: {s.concat: [s, s]}}}}, 0]": "longer than 10,000,000",
}


@pytest.mark.parametrize(("action", "cause"), FAILURES.items())
def test_a_failure_names_its_cause(action, cause, monkeypatch):
    monkeypatch.setattr(scope, "MAX_STEPS", 5000)
    engine = Engine(evaluating("double", action))
    with pytest.raises(ModelError) as failure:
        engine.score(None)
    assert cause in str(failure.value)


def test_a_documents_own_timeout_holds():
    engine = Engine(document("null", {"while": True, "do": 1}, options={"timeout": 20}))
    with pytest.raises(ModelError, match="timeout of 20 milliseconds"):
        engine.score(None)


REFUSED_ACTIONS = {
    "{time.year: [nonsense]}": "action: haizen does not support the PFA function time.year",
    "{if: true, then: 1, else: {rand.int: []}}": "function rand.int",
    "{a.map: [reals, {fcn: m.special.lnGamma}]}": "function m.special.lnGamma",
    "{emit: [1]}": "function emit",
    "{cell: ints, to: none}": "special form cell-to",
    "{pool: ages, path: [[ann]], to: 1, init: 0}": "special form pool-to",
    "{pool: ages, del: [ann]}": "special form pool-del",
    "{pack: [{int32: 1}]}": "special form pack",
    "{try: 1, filter: [empty array]}": "try with a filter",
    "{if: true, than: 1}": "the keys ['if', 'than'] is neither a call nor",
    "[actionsStarted]": "the symbol actionsStarted",
    "[nonsense]": "the symbol 'nonsense' is not declared",
    "[{do: {let: {x: 1}}}, x]": "the symbol 'x' is not declared",
    "{let: {ints: 1}}": "'ints' is declared twice",
    "{set: {input: null}}": "'input' cannot be set here",
    "{u.small: {do: [{set: {ints: none}}, 1]}}": "'ints' cannot be set here",
    "{set: {ints: reals}}": "must be array of int, but is array of double",
    "[point.y]": "Point has no field 'y'; it has x, tags",
    "{attr: point, path: [name]}": "must be named by a literal string",
    "{cell: nonsense}": "the cell 'nonsense' is not defined",
    "{u.nonsense: []}": "the function u.nonsense is not defined",
    "{u.less: [1]}": "u.less takes 2 arguments, but is given 1",
    "{u.small: 0.5}": "the argument 'x' of u.small must be int, but is double",
    "{m.sqrt: [1, 2]}": "m.sqrt takes (double), but is given (int, int)",
    "{+: [present, 1]}": "but is given ([null, int], int)",
    "{//: [1.5, 1]}": "// takes (int or long, A)",
    "{'==': [size, [large]]}": "but is given (Size, string)",
    "{'<': [votes, votes]}": "have no order",
    "{a.map: [ints, {fcn: u.less}]}": "function (int, int) -> int",
    "{a.reduce: [ints, {fcn: +}]}": "+ is generic",
    "{a.map: [ints, {fcn: u.less, fill: {z: 1}}]}": "no parameter 'z' to fill",
    "{let: {f: {fcn: u.odd}}}": "a function stands where a value is needed",
    "{if: 1, then: 1, else: 2}": "a condition must be boolean, but is int",
    "{cast: either, cases: [{as: int, named: x, do: x}]}": "no case for string",
    "{new: {x: 1}, type: Point}": "lacks the field 'tags'",
    "{type: Nonsense, value: 1}": "the type 'Nonsense' is not defined",
    "{type: {type: enum, name: Size, symbols: [a]}, value: a}": "Size is defined twice",
    "{int: 2147483648}": "out of range for the type int",
    "{string: a}": "must be double, but is string",
}
REFUSED = {
    **{cause: evaluating("double", action) for action, cause in REFUSED_ACTIONS.items()},
    "PFA's method emit": document("int", 1, method="emit"),
    "PFA's method fold": document("int", 1, method="fold", zero=0),
    "has no output": {"input": "int", "action": 1},
    "the top-level field 'cell' is unknown": document("int", 1, cell={}),
    "the cell c: haizen does not support the source json": document(
        "int", 1, cells={"c": {"type": "int", "init": "model.json", "source": "json"}}
    ),
    "the cell c: init.1: expected int, got 'x'": document(
        "int", 1, cells={"c": {"type": INTS, "init": [1, "x"]}}
    ),
    "u.unused: haizen does not support the PFA function re.split": document(
        "int", 1, fcns={"unused": function("int", {"re.split": []})}
    ),
    "begin: the PFA document failed: not ready": document("int", 1, begin={"error": "not ready"}),
    'is written "null", in quotes': document([None, "int"], 1),
    "repeats a type": document(["int", "int"], 1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_document_is_refused_at_load(cause):
    with pytest.raises(SetupError) as refusal:
        Engine(REFUSED[cause])
    assert cause in str(refusal.value)


def test_the_manual_lists_every_function():
    rows = re.findall(
        r"^\| (?:`([a-z.]+)`|Core) \| (`.*) \|$", (ROOT / "docs/models/pfa.md").read_text(), re.MULTILINE
    )
    listed = {
        prefix + name.replace("\\", "") for prefix, names in rows for name in re.findall("`(.+?)`", names)
    }
    assert listed == LIBRARY.keys()


def test_the_sample_is_served():
    need(SAMPLE.is_file(), "the PFA sample is not in shared/data")
    rows = [dict(zip(("one", "two", "three"), row, strict=True)) for row in SAMPLE_ROWS.values()]
    with serve(SAMPLE) as server:
        assert server.answer(json={"instances": rows}) == {"predictions": list(SAMPLE_ROWS)}


def test_an_unsupported_function_stops_the_start(tmp_path):
    (path := tmp_path / "model.pfa").write_text(json.dumps(document("int", {"rand.int": []})))
    assert "does not support the PFA function rand.int" in error_line("serve", path)


def node(field, operator, value, **ways):
    return {"field": field, "operator": operator, "value": value, **ways}


def walking(action, tree, datum, **more_fields):
    way = ["Node", "double", "null"]
    values = ["double", "string", array("string")]
    fields = {"field": enum("Field", *datum), "operator": "string", "value": values, "pass": way, "fail": way}
    cells = {"tree": {"type": record("Node", **fields, **more_fields), "init": tree}}
    return document(["null", "double"], action, input=record("Datum", **datum), cells=cells)


def of_a_node(gives, body):
    return function(gives, body, d="Datum", t="Node")


SIMPLE_TREE = {"model.tree.simpleTree": ["input", {"cell": "tree"}]}
LEAVES = {"pass": {"double": 1}, "fail": {"double": 0}}
TREE_TESTS = [
    ("int", "<", {"double": 2.5}, 2, 3),
    ("double", "<=", {"double": 2}, 2, NAN),
    ("long", ">", {"double": 2}, 3, 2),
    ("double", ">=", {"double": 2}, 2, NAN),
    ("float", "==", {"double": 0.5}, 0.5, 0.1),
    ("string", "!=", {"string": "a"}, "b", "a"),
    ("string", "<", {"string": "b"}, "a", "c"),
    ("string", "in", {"array": ["a", "b"]}, "b", "c"),
    ("string", "notIn", {"array": ["a"]}, "b", "a"),
    (MAYBE_INT, "isMissing", {"double": 0}, None, 0),
    (MAYBE_INT, "notMissing", {"double": 0}, 0, None),
]


@pytest.mark.parametrize(("type_", "operator", "value", "passing", "failing"), TREE_TESTS)
def test_a_trees_comparison(type_, operator, value, passing, failing):
    engine = Engine(walking(SIMPLE_TREE, node("x", operator, value, **LEAVES), {"x": type_}))
    assert [engine.score({"x": x}) for x in (passing, failing)] == [{"double": 1}, {"double": 0}]


@pytest.mark.parametrize(
    ("type_", "operator", "value", "cause"),
    [
        ("int", "=<", {"double": 1}, "invalid comparison operator '=<'"),
        ("int", "<", {"string": "1"}, "bad value type: the field 'x' is int"),
        ("int", "in", {"array": ["1"]}, "bad value type"),
        (MAYBE_INT, "<", {"double": 1}, "bad value type"),
    ],
)
def test_a_trees_comparison_that_makes_no_sense(type_, operator, value, cause):
    engine = Engine(walking(SIMPLE_TREE, node("x", operator, value, **LEAVES), {"x": type_}))
    with pytest.raises(ModelError, match=cause):
        engine.score({"x": 1})


def test_a_tree_must_list_the_datums_fields_in_order():
    swapped = walking(SIMPLE_TREE, node("x", "<", {"double": 1}, **LEAVES), {"x": "int", "y": "int"})
    swapped["input"]["fields"].reverse()
    with pytest.raises(SetupError, match="enum of the fields of D, in order"):
        Engine(swapped)


def test_a_tree_with_a_way_for_missing_values():
    test = of_a_node(["null", "boolean"], {"model.tree.missingTest": ["d", "t"]})
    fallback = node(
        "y", "==", {"string": "a"}, **{"pass": {"double": 2}, "fail": {"double": 3}, "missing": None}
    )
    tree = node("x", "<", {"double": 5}, **LEAVES, missing={"Node": fallback})
    action, datum = (
        {"model.tree.missingWalk": ["input", {"cell": "tree"}, test]},
        {"x": MAYBE_INT, "y": ["string", "null"]},
    )
    engine = Engine(walking(action, tree, datum, missing=["Node", "double", "null"]))
    answers = [engine.score({"x": x, "y": y}) for x, y in ((4, None), (5, "a"), (None, "a"), (None, None))]
    assert answers == [{"double": 1}, {"double": 0}, {"double": 2}, None]


def test_compound_and_surrogate_tests():
    tests = [node("x", ">", {"double": 0}), node("y", ">", {"double": 0})]
    cells = {
        "tests": {
            "type": array(record("Node", field=enum("Field", "x", "y"), operator="string", value=["double"])),
            "init": tests,
        }
    }
    simple = of_a_node("boolean", {"model.tree.simpleTest": ["d", "t"]})
    for operator, expected in (
        ("and", [False, False, True]),
        ("or", [False, True, True]),
        ("xor", [False, True, False]),
    ):
        action = {"model.tree.compoundTest": ["input", [operator], {"cell": "tests"}, simple]}
        engine = Engine(document("boolean", action, input=record("Datum", x="int", y="int"), cells=cells))
        assert [engine.score({"x": x, "y": y}) for x, y in ((0, 0), (0, 1), (1, 1))] == expected
    missing = of_a_node(["null", "boolean"], {"model.tree.missingTest": ["d", "t"]})
    action = {"model.tree.surrogateTest": ["input", {"cell": "tests"}, missing]}
    engine = Engine(document("boolean", action, input=record("Datum", x=MAYBE_INT, y=MAYBE_INT), cells=cells))
    assert [engine.score({"x": x, "y": 1}) for x in (0, None)] == [False, True]
    with pytest.raises(ModelError, match="no successful surrogate"):
        engine.score({"x": None, "y": None})


def test_a_deep_forest_votes_from_several_threads(tmp_path):
    def counting(start):
        """It answers how many of the thresholds start, start + 1 and so on lie below x."""
        way = {"double": 100}
        for depth in reversed(range(100)):
            way = {
                "Node": node("x", "<=", {"double": start + depth}, **{"pass": {"double": depth}, "fail": way})
            }
        return way["Node"]

    votes = {
        "a.map": [
            {"cell": "trees"},
            function(["null", "double"], {"model.tree.simpleTree": ["input", "t"]}, t="Node"),
        ]
    }
    known = function("double", {"impute.errorOnNull": "vote"}, vote=["null", "double"])
    forest = walking({"a.mean": {"a.map": [votes, known]}}, counting(0), {"x": "double"})
    forest["cells"]["trees"] = {"type": array("Node"), "init": [counting(start) for start in (-10, 0, -2)]}
    (path := tmp_path / "forest.pfa").write_text(json.dumps(forest))
    engine = load_pfa(path)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(engine.score, [{"x": x} for x in range(90)])) == [
            {"double": x + 4} for x in range(90)
        ]
    assert engine.is_stateless


def linear(datum, coeff, const, model):
    cells = {"model": {"type": record("Model", coeff=coeff, const=const), "init": model}}
    return document(const, {"model.reg.linear": ["input", {"cell": "model"}]}, input=datum, cells=cells)


SPARSE = mapping("double")
REGRESSIONS = [
    (linear(INTS, DOUBLES, "double", {"coeff": [2, -1], "const": 0.5}), [3, 4], 2.5),
    (
        linear(DOUBLES, array(DOUBLES), DOUBLES, {"coeff": [[2, -1], [0, 3]], "const": [1, 2]}),
        [3, 4],
        [3.0, 14.0],
    ),
    (linear(SPARSE, SPARSE, "double", {"coeff": {"a": 2, "b": 5}, "const": 1}), {"a": 3, "c": 9}, 7.0),
    (
        linear(SPARSE, mapping(SPARSE), SPARSE, {"coeff": {"p": {"a": 2}}, "const": {"q": 1}}),
        {"a": 3},
        {"p": 6.0, "q": 1.0},
    ),
]


@pytest.mark.parametrize(("model", "datum", "expected"), REGRESSIONS)
def test_a_regression(model, datum, expected):
    assert_same(Engine(model).score(datum), expected)


def test_a_regression_refuses_a_datum_of_another_length():
    with pytest.raises(ModelError, match="misaligned coeff: the datum has 3 values, and the model 2"):
        Engine(REGRESSIONS[0][0]).score([1, 2, 3])


def test_clusters():
    centers = {"a": [0, 0], "b": [3, 3], "c": [5, 0], "twin": [0, 0]}
    init = [{"center": center, "id": name} for name, center in centers.items()]
    cells = {"all": {"type": array(record("Cluster", center=INTS, id="string")), "init": init}}
    closest = Engine(
        document("Cluster", {"model.cluster.closest": ["input", {"cell": "all"}]}, input=DOUBLES, cells=cells)
    )
    assert [closest.score(x)["id"] for x in ([1, 1], [4, 2])] == ["a", "b"]
    for datum, cause in (([1], "dimensions of vectors do not match"), ([NAN, 0], "is NaN")):
        with pytest.raises(ModelError, match=cause):
            closest.score(datum)
    gaps = array(["null", "double"])
    metric = function("double", {"metric.taxicab": [{"fcn": "metric.absDiff"}, "x", "y"]}, x=gaps, y=gaps)
    action = {"model.cluster.closestN": [3, "input", {"cell": "all"}, metric]}
    nearest = Engine(document(array("Cluster"), action, input=gaps, cells=cells))
    assert [cluster["id"] for cluster in nearest.score([None, 0])] == ["a", "c", "twin"]


def echo(type_):
    return Engine(document(type_, "input", input=type_))


ROW = record("Row", age="int", weight=["null", "float"], size=enum("Size", "S", "L"), ok="boolean", more=INTS)
ROW["fields"][-1]["default"] = [7]
GOOD_ROW = {"age": 3, "weight": 0.5, "size": "S", "ok": True}


def test_columns_are_the_fields_of_a_record():
    kinds = ("integer", "number", "text", "boolean", "value")
    assert echo(ROW).columns == tuple(zip([*GOOD_ROW, "more"], kinds, strict=True))
    assert echo(DOUBLES).columns is None


@pytest.mark.parametrize(
    ("type_", "given", "expected"),
    [
        (ROW, GOOD_ROW | {"age": 3.0}, GOOD_ROW | {"weight": {"float": 0.5}, "more": [7]}),
        (
            array(["double", "int", "string"]),
            [1, 1.0, {"double": 1}, "nan"],
            [{"int": 1}, {"double": 1.0}, {"double": 1.0}, {"string": "nan"}],
        ),
        (["int", record("R", x="int") | {"namespace": "a.b"}], {"R": {"x": 1}}, {"a.b.R": {"x": 1}}),
        (DOUBLES, ["-inf", "NaN", "1e-5"], [-INF, NAN, 1e-5]),
    ],
)
def test_an_input_and_its_echo(type_, given, expected):
    assert_same(echo(type_).score(given), expected)


@pytest.mark.parametrize(
    ("type_", "given", "cause"),
    [
        (ROW, GOOD_ROW | {"age": 3.5}, "input.age: expected int, got 3.5"),
        (ROW, GOOD_ROW | {"age": True}, "input.age: expected int, got true"),
        (ROW, GOOD_ROW | {"age": None}, "input.age: expected int, got null"),
        (ROW, GOOD_ROW | {"age": 2**31}, "input.age: 2147483648 is out of range"),
        (ROW, GOOD_ROW | {"weight": 1e39}, "input.weight: 1e+39 is out of range for the type float"),
        (ROW, GOOD_ROW | {"size": "M"}, "input.size: expected one of S, L, got 'M'"),
        (ROW, GOOD_ROW | {"more": [1, "2"]}, "input.more.1: expected int"),
        (ROW, GOOD_ROW | {"mroe": []}, "'more' of Row is missing, and 'mroe' is not one of its fields"),
        (ROW, {"age": 3}, "the field 'weight' of Row is missing"),
        (ROW, [3], "expected the record Row, got a list of 1"),
        ("double", 10**400, "out of range"),
        (["string", enum("E", "a")], "a", 'write {"string": ...} or {"E": ...}'),
        ({"type": "fixed", "name": "Two", "size": 2}, "abc", "expected Two"),
    ],
)
def test_a_bad_input_names_the_field(type_, given, cause):
    with pytest.raises(BadInput) as refusal:
        echo(type_).score(given)
    assert cause in str(refusal.value)


AS_YAML = """\
"@": line 1 of the generator
input: Later
output: double
action: {"@": line 4, "*": [input.no, {cell: rate}]}
cells: {rate: {type: double, init: 5e-1}}
fcns:
  f:
    params: []
    do: {new: {no: 1}, type: Later}
    ret: {type: record, name: Later, fields: [{name: "no", type: int}]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_with_locator_marks_and_a_type_that_is_defined_later(tmp_path, encoding):
    (path := tmp_path / "model.pfa").write_text(AS_YAML, encoding=encoding, newline="\r\n")
    assert load_pfa(path).score({"no": 3}) == 1.5


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ('{"input": "int", "outp', "not valid JSON"),
        ("input: [int", "line 1"),
        ("[1]", "holds a list of 1"),
        ("\0\1", "NUL bytes"),
        ('{"a": ' * 5000, "nested too deeply"),
        (ALIASES, "aliases expand"),
        ("a: &a [*a]", "nested too deeply"),
        ("doc: 2020-01-01", "put it in quotes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_its_cause(tmp_path, text, cause):
    (path := tmp_path / "model.pfa").write_text(text)
    with pytest.raises(SetupError, match=rf"model\.pfa: .*{cause}"):
        load_pfa(path)
