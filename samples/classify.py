"""Names what a picture shows, with ResNet-50 from `transformers` under `torch.compile`."""

import argparse
import time

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import irflow

MODEL = "microsoft/resnet-50"
MEAN, DEVIATION, REPEATS = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225]), 3


def pixels(picture):
    """The middle of the picture, as the model was trained to see it."""
    square = ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (256, 256)).crop((16, 16, 240, 240))
    return torch.from_numpy((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).permute(2, 0, 1)[None]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("--device", help="an index, or part of a device's name")
    options = parser.parse_args()
    try:
        image = pixels(Image.open(options.picture))
    except OSError as error:
        parser.error(str(error))

    device, model = irflow.Device(options.device), AutoModelForImageClassification.from_pretrained(MODEL)
    classify = torch.compile(model, backend="irflow", options={"device": device})
    for chance, number in zip(*classify(image).logits[0].softmax(0).topk(5), strict=True):
        print(f"{chance:6.1%}  {model.config.id2label[int(number)]}")

    start = time.perf_counter()
    for _ in range(REPEATS):
        classify(image)
    print(f"{(time.perf_counter() - start) / REPEATS * 1e3:.0f} ms an image on {device.name}")


if __name__ == "__main__":
    main()
