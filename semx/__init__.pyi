from .data.dataset import Annotation, Dataset, Example
from .data.load import load_dataset
from .data.merging import merge_datasets
from .data.synthetic import render_scenes
from .detection.results import Classification, Detection
from .detector import Detector
from .drawing.detections import draw_detections
from .errors import DataError, DataWarning, ModelFileError
from .evaluation import evaluate
from .exemplars.finder import ExemplarFinder, find_objects
from .labeling.export import export_detections
from .labeling.uncertainty import select_uncertain_images
from .labeling.video import FrameDetections, detect_video
from .metrics.evaluation import Evaluation
from .retrieval.image_index import ImageIndex
from .retrieval.ranking import Hit
from .segmentation.results import Segmentation

__all__ = [
    "Annotation",
    "Classification",
    "DataError",
    "DataWarning",
    "Dataset",
    "Detection",
    "Detector",
    "Evaluation",
    "Example",
    "ExemplarFinder",
    "FrameDetections",
    "Hit",
    "ImageIndex",
    "ModelFileError",
    "Segmentation",
    "detect_video",
    "draw_detections",
    "evaluate",
    "export_detections",
    "find_objects",
    "load_dataset",
    "merge_datasets",
    "render_scenes",
    "select_uncertain_images",
]
