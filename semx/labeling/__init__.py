"""Detection for labeling and counting: videos, exports, and the images to label next."""
