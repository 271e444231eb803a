"""Peak memory of `semx detect` in each format, for a short and a long video and directory.

The inputs repeat one image. --fake replaces the search with 30 fixed boxes, so that long inputs are
quick and the search's own peak does not hide growth in reading, drawing and writing.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from markdown_table import print_header, print_row
from timing import time_process

OUTPUT_NAMES = {
    **dict.fromkeys(("table", "jsonl", "csv", "coco")),
    **dict.fromkeys(("yolo", "voc"), "labels"),
    **dict.fromkeys(("coco-dataset", "label-studio"), "export.json"),
}
# These run in child processes, whose peak memory would otherwise start at that of this process.
WRITE_VIDEO = """
import sys, cv2
image = cv2.imread(sys.argv[1])
writer = cv2.VideoWriter(sys.argv[2], cv2.VideoWriter.fourcc(*"mp4v"), 25, image.shape[1::-1])
for _ in range(int(sys.argv[3])):
    writer.write(image)
writer.release()
"""
RUN_WITH_FAKE_DETECTIONS = """
import semx, semx.cli.app
semx.Detector.detect = lambda self, *_, **__: [
    semx.Detection(self.classes[0], 0.9, (x + 0.1, 20.1, x + 30.1, 60.1)) for x in range(0, 270, 9)
]
semx.cli.app.main()
"""


def write_input(image: Path, directory: Path, input_type: str, length: int) -> Path:
    if input_type == "video":
        path = directory / f"{length}.mp4"
        time_process([sys.executable, "-c", WRITE_VIDEO, image, path, length])
        return path
    (path := directory / str(length)).mkdir()
    for index in range(length):
        (path / f"{index:06d}{image.suffix}").symlink_to(image.absolute())
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--lengths", type=int, nargs=2, default=[100, 2000])
    parser.add_argument("--formats", nargs="+", choices=OUTPUT_NAMES, default=list(OUTPUT_NAMES))
    parser.add_argument("--inputs", nargs="+", default=["video", "directory"])
    parser.add_argument("--draw", action="store_true")
    parser.add_argument("--fake", action="store_true")
    parser.add_argument("--jobs", default="1")
    arguments = parser.parse_args()
    program = ["-c", RUN_WITH_FAKE_DETECTIONS] if arguments.fake else ["-m", "semx"]
    short_length, long_length = arguments.lengths
    print_header("Input", "Format", f"MB, {short_length}", f"MB, {long_length}", "CPU ms per item")
    with tempfile.TemporaryDirectory() as name:
        for input_type in arguments.inputs:
            paths = [
                write_input(arguments.image, Path(name), input_type, length)
                for length in arguments.lengths
            ]
            for format_name in arguments.formats:
                if (input_type, format_name) == ("video", "coco"):
                    continue
                results = []
                for path in paths:
                    with tempfile.TemporaryDirectory() as output_directory:
                        command = ["detect", arguments.model, path, "--format", format_name]
                        command += ["--jobs", arguments.jobs]
                        if output_name := OUTPUT_NAMES[format_name]:
                            command += ["--out", Path(output_directory, output_name)]
                        command += ["--draw", output_directory] * arguments.draw
                        result = time_process([sys.executable, "-P", *program, *command])
                        results.append((result.peak_memory_mb, result.cpu_seconds))
                (short_mb, short_seconds), (long_mb, long_seconds) = results
                item_ms = 1e3 * (long_seconds - short_seconds) / (long_length - short_length)
                print_row(input_type, format_name, short_mb, long_mb, item_ms)


if __name__ == "__main__":
    main()
