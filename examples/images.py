"""Decodes and augments images in the workers, and trains a small JAX classifier on them.

A folder of photographs, with a subfolder for each class, needs only `shmloader.Image`. Otherwise
the files are laid out as Hugging Face's are, with a struct `image` that has `bytes`, and a `label`,
and a transform shows how to augment them in your own way. Needs the `image` extra.
"""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import shmloader

SIZE = 32


def write_images(folder, count):
    """JPEGs of many sizes; the label says which colour dominates."""
    rng = np.random.default_rng(0)
    rows = []
    for label in rng.integers(0, 3, count):
        pixels = rng.integers(0, 160, (*rng.integers(40, 80, 2), 3), np.uint8)
        pixels[..., label] += 40
        Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
        rows.append({"image": {"bytes": jpeg.getvalue()}, "label": label})
    pq.write_table(pa.Table.from_pylist(rows), f"{folder}/images.parquet", row_group_size=256)
    return folder


def augment(batch, rng):
    """Runs in a worker. `rng` is keyed by the position, so a resumed run sees the same crops."""
    images = np.empty((len(batch["label"]), SIZE, SIZE, 3), np.uint8)
    for row, encoded in enumerate(batch["encoded"].to_pylist()):
        image = Image.open(io.BytesIO(encoded)).convert("RGB")
        side = rng.uniform(0.6, 1) * min(image.size)
        left, top = rng.uniform(0, np.array(image.size) - side)
        crop = np.asarray(image.resize((SIZE, SIZE), box=(left, top, left + side, top + side)))
        images[row] = crop[:, ::-1] if rng.random() < 0.5 else crop
    return {"image": images, "label": batch["label"]}  # Bytes travel; the device makes floats.


def has_class_folders(folder):
    root = Path(folder)
    if any(file.suffix in (".parquet", ".arrow") for file in root.rglob("*")):
        return False
    kinds = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm")
    return any(file.suffix.lower() in kinds for file in root.glob("*/*"))


def photographs(folder, batch_size):
    image = shmloader.Image("bytes", SIZE, crop="random", scale=(0.4, 1), flip=True)
    return shmloader.Spec(
        shmloader.Source(folder, format="files"),
        batch_size,
        columns={"image": image, "label": "label"},
        shuffle=True,
    )


def train(spec, epochs, classes=None):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def train_step(params, batch):
        def loss(params):
            patches = (batch["image"] / 255 - 0.5).reshape(-1, SIZE // 4, 4, SIZE // 4, 4, 3)
            features = jax.nn.relu(jnp.einsum("bhiwjc,ijcf->bhwf", patches, params["filters"]))
            scores = jax.nn.log_softmax(features.mean((1, 2)) @ params["out"])
            return -jnp.take_along_axis(scores, batch["label"][:, None], 1).mean()

        value, grads = jax.value_and_grad(loss)(params)
        return jax.tree.map(lambda p, g: p - 0.3 * g, params, grads), value

    filters = np.random.default_rng(0).standard_normal((4, 4, 3, 32), np.float32) / 4
    with shmloader.Client(spec) as client:
        out = np.zeros((32, classes or len(client.classes)), np.float32)
        params = {"filters": filters, "out": out}
        for epoch in range(epochs):
            client.reset(epoch)
            losses = []
            for batch in client:
                params, loss = train_step(params, batch)
                losses.append(loss)
            print(f"epoch {epoch}: loss {np.mean(jax.device_get(losses)):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="photographs or Parquet; default: generated data")
    parser.add_argument("--classes", type=int, default=3, help="of Parquet files")
    parser.add_argument("--images", type=int, default=2048, help="images to generate")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()
    if options.folder and has_class_folders(options.folder):
        train(photographs(options.folder, options.batch_size), options.epochs)
        return
    with tempfile.TemporaryDirectory() as scratch:
        spec = shmloader.Spec(
            options.folder or write_images(scratch, options.images),
            options.batch_size,
            columns={"encoded": "image.bytes", "label": "label"},
            shuffle=True,
            remainder="drop",
            transform=augment,
        )
        train(spec, options.epochs, options.classes)


if __name__ == "__main__":
    main()
