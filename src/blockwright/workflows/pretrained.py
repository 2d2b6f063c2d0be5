from blockwright.nn.hf.loading import ModelLoader
from blockwright.workflows.export import read_image_size


def image_size(name: str, source: str) -> tuple[int, int] | None:
    return read_image_size(ModelLoader(source))
