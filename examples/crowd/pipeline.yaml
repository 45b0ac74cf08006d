# Finds the faces in a photo, cuts out each person's head, and has a classifier say what it sees there.
#
# Put version-RFB-640.onnx in this folder. It is in models/onnx of
# https://github.com/Linzaer/Ultra-Light-Fast-Generic-Face-Detector-1MB
#
#   haizen serve examples/crowd
#   curl localhost:8080/predict --data-binary @crowd.jpg
inputs:
  photo: image

steps:
  faces:
    source: version-RFB-640.onnx
    detection: ../faces.yaml
    inputs: photo

  heads:
    source: steps.py:crop
    each: faces
    when: item.score >= 0.999
    inputs: {photo: photo, box: item.box}

  looks:
    source: hf:timm/resnet18.a1_in1k
    each: heads
    parameters: {top_k: 1}

  summary:
    source: steps.py:summarise
    inputs: {faces: faces, labels: looks.*.0.label}
