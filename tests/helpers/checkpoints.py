"""Edit a saved checkpoint's tensors and config."""

from safetensors.torch import load_file, save_file

from tests.helpers.folding import edit_json


def read_tensors(directory, file_name="model.safetensors"):
    return {key: tensor.clone() for key, tensor in load_file(directory / file_name).items()}


def rewrite_tensors(directory, transform, file_name="model.safetensors"):
    """Replace the file's tensors by `transform(tensors)`. A value of None removes its key."""
    tensors = transform(read_tensors(directory, file_name))
    (directory / file_name).unlink()
    tensors = {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}
    save_file(tensors, directory / file_name, {"format": "pt"})


def update_tensors(directory, changes, file_name="model.safetensors"):
    rewrite_tensors(directory, lambda tensors: tensors | changes, file_name)


def rename_keys(directory, old, new, file_name="model.safetensors"):
    rewrite_tensors(
        directory, lambda tensors: {key.replace(old, new): value for key, value in tensors.items()}, file_name
    )


def update_config(directory, **fields):
    """Set `fields` at the top level of config.json and in its `text_config`."""
    edit_json(
        directory / "config.json",
        lambda config: [section.update(fields) for section in (config, config["text_config"])],
    )
