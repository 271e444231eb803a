"""Images and detections that are hard to export."""

from PIL import ExifTags, Image

from semx import Detection

CLASSES = ("007", "no", "<b>&amp;", "=1+1", 'a, "b": #c', "猫", "unused")
# The size of each image as displayed.
WIDTH, HEIGHT = 80, 50


def write_images(directory, names):
    """Write the images, and return distinct detections for each. A JPEG file has a rotation."""
    detections = {}
    for index, name in enumerate(names):
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".jpg":
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = 6
            Image.new("RGB", (HEIGHT, WIDTH), (index, 90, 200)).save(path, exif=exif)
        else:
            Image.new("RGB", (WIDTH, HEIGHT), (index, 90, 200)).save(path)
        detections[path] = [
            Detection(label, 0.75, (index + offset, 2.5, WIDTH - offset, 30.1 + offset))
            for offset, label in enumerate(CLASSES[:-1])
            if "empty" not in name
        ]
    return detections
