"""Drawing detections into image arrays, without matplotlib."""
