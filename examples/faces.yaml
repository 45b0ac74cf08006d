# For version-RFB-320.onnx and version-RFB-640.onnx, from
# https://github.com/Linzaer/Ultra-Light-Fast-Generic-Face-Detector-1MB
#
#   haizen serve version-RFB-640.onnx --detection examples/faces.yaml
resize: stretch
# antialias: false  # Resizes as OpenCV does in that repository, and more slowly.
mean: 127
std: 128
layout: ssd
labels: [face]
threshold: 0.7
candidates: 200
iou: 0.3
