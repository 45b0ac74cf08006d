steps:
  a: {source: inner.yaml}
  b: {source: "steps.py:add"}
  c: {source: ../library/negate.py}
  d: {source: ../library/scale.py}
