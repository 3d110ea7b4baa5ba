"""Embeddings by a pretrained network (DINOv2: Oquab et al. 2023), through `transformers`."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from threadpoolctl import ThreadpoolController

from lcmd_dask.errors import LcmdError, UnusableImageError
from lcmd_dask.images.decoder import composite_on_white

DEFAULT_NETWORK_MODEL = "facebook/dinov2-small"
NETWORK_INSTALL_COMMAND = "pip install 'lcmd-dask[dinov2]'"
_PROBE_LENGTH = 16
# Between processors and library versions, one model's unit vectors differ far less than this.
_PROBE_TOLERANCE = 0.05
# Resizing by the shorter side would blow a thin strip up to gigabytes.
_LONGEST_ASPECT = 8
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_loading = threading.Lock()


def is_network_installed() -> bool:
    return all(find_spec(package) for package in ("torch", "transformers"))


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _cause(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


class EmbeddingNetwork:
    """A model from the Hugging Face hub or a folder. Only safetensors are read, and no code."""

    def __init__(self, model: str) -> None:
        import torch
        from transformers import AutoImageProcessor, AutoModel
        from transformers.utils import cached_file

        with _quiet():
            self._processor = AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
            # Given only pickled weights, transformers would ask the hub to convert them.
            lenient = partial(cached_file, model, _raise_exceptions_for_missing_entries=False)
            if not any(map(lenient, _WEIGHTS)):
                raise ValueError("it has no safetensors weights, and pickles are never loaded")
            network, found = AutoModel.from_pretrained(
                model,
                trust_remote_code=False,
                use_safetensors=True,
                dtype=torch.float32,
                output_loading_info=True,
            )
        # Weights that the file lacks are random. A classifier's file often has no pooler.
        self._model, self._pools = model, not found["missing_keys"]
        if lacking := [key for key in found["missing_keys"] if "pooler" not in key]:
            raise ValueError(f"its weights lack {min(lacking)}")
        names = (name for name, _ in network.named_parameters())
        self._has_class_token = any(re.search("cls_token|class_embedding", n) for n in names)
        if hasattr(network.config, "mask_ratio"):
            network.config.mask_ratio = 0.0  # ViT-MAE would hide most of each image, at random.
        self._device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self._network = network.to(self._device).eval()
        self._openmp = ThreadpoolController().select(user_api="openmp")
        pattern = np.fromfunction(lambda y, x, c: (x * y * (c + 1)) // 8 % 256, (96, 96, 4))
        pattern[..., 3] = 255
        embedded = self.describe(pattern.astype(np.uint8))
        if not np.allclose(embedded, self.describe(pattern.astype(np.uint8)), atol=1e-4):
            raise ValueError("its embeddings are random")
        self.width, self.probe = len(embedded), embedded[:_PROBE_LENGTH].tolist()

    def _embed(self, pixels: Any) -> Any:
        network = self._network
        outputs = getattr(network, "get_image_features", network)(pixel_values=pixels)
        if self._pools and (pooled := outputs.get("pooler_output")) is not None:
            return pooled
        if (states := outputs.last_hidden_state).ndim == 4:
            return states.mean(dim=(2, 3))
        return states[:, 0] if self._has_class_token else states.mean(dim=1)

    def describe(self, rgba: np.ndarray) -> np.ndarray:
        """A unit vector. Images go through one by one, so that none depends on a batch."""
        image = Image.fromarray(composite_on_white(rgba))
        if (longest := _LONGEST_ASPECT * min(image.size)) < max(image.size):
            image = image.resize((min(image.width, longest), min(image.height, longest)))
        pixels = self._processor(image, return_tensors="pt")["pixel_values"].to(self._device)
        return self._unit_vector(partial(self._embed, pixels))

    @property
    def has_text_encoder(self) -> bool:
        return hasattr(self._network, "get_text_features")

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            with _quiet():
                return AutoTokenizer.from_pretrained(self._model, trust_remote_code=False)
        except Exception as error:  # As in `_load`.
            raise LcmdError(
                f"{self._model}: cannot load its tokenizer ({_cause(error)})"
            ) from error

    def describe_text(self, text: str) -> np.ndarray:
        """A unit vector among the images'. What is past the model's length is cut off."""
        length = self._network.config.text_config.max_position_embeddings
        # SigLIP takes the last place, so it must be padded as it was in training.
        options = {"padding": "max_length", "truncation": True, "max_length": length}
        with _loading:
            tokens = self._tokenizer(text, return_tensors="pt", **options).to(self._device)
        return self._unit_vector(lambda: self._network.get_text_features(**tokens).pooler_output)

    def _unit_vector(self, embed: Callable[[], Any]) -> np.ndarray:
        import torch

        # Tasks already fill the cores. Asking first makes torch set this thread's count now.
        torch.get_num_threads()
        with self._openmp.limit(limits=1), torch.inference_mode():
            vector = embed().ravel().cpu().numpy()
        if not 0 < (length := np.linalg.norm(vector)) < np.inf:
            raise UnusableImageError("the network gives no embedding for it")
        return vector / length


@lru_cache(maxsize=4)
def _load(model: str) -> EmbeddingNetwork:
    if not is_network_installed():
        raise LcmdError(
            f"{model}: a network needs torch and transformers: {NETWORK_INSTALL_COMMAND}"
        )
    if Path(model).is_absolute() and not Path(model).is_dir():
        raise LcmdError(f"{model}: no such folder; fill it with: hf download NAME --local-dir DIR")
    try:
        return EmbeddingNetwork(model)
    except MemoryError:
        raise
    except Exception as error:  # The hub, the loaders and each model have exceptions of their own.
        fetch = "" if Path(model).is_dir() else f"; to fetch it, run: hf download {model}"
        raise LcmdError(
            f"{model}: cannot load this image model ({_cause(error)}){fetch}"
        ) from error


def load_network(model: str, probe: list[float] | None = None) -> EmbeddingNetwork:
    """This process's copy of a model. With a `probe`, it must be the model that gave it."""
    with _loading:
        network = _load(model)
    if probe and not (
        len(probe) == len(network.probe)
        and np.linalg.norm(np.subtract(probe, network.probe))
        <= _PROBE_TOLERANCE * np.linalg.norm(probe)
    ):
        raise LcmdError(
            f"{model}: is not the model that described the store's images: "
            "restore that one, or run `lcmd index` again"
        )
    return network
