steps: {a: {source: ../library/scale.py}}
