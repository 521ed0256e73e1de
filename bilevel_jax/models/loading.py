"""Loads a published model from the Hugging Face hub or from a directory."""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors

from bilevel_jax.compute_config import ComputeConfig
from bilevel_jax.errors import BilevelError
from bilevel_jax.models.backbone import Backbone, Model
from bilevel_jax.models.decoder import Decoder
from bilevel_jax.models.decoder_config import DEFAULTS
from bilevel_jax.models.t5 import T5
from bilevel_jax.models.tokenizer import Tokenizer
from envs_jax.common.errors import summarize_error
from envs_jax.common.files import parse_json

# By `model_type` in `config.json`.
BACKBONES: dict[str, type[Backbone]] = {"t5": T5, **dict.fromkeys(DEFAULTS, Decoder)}
CONVERSION_ADVICE = "Load it with transformers, and write a directory with `save_pretrained`"
MAX_TIMEOUT_SECONDS = 2**31 // 1000  # A longer timeout overflows the HTTP client's `poll`.
hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)

type ComputeSelector = Callable[[Backbone], ComputeConfig]


def load_model(
    name: str, revision: str | None = None, select_compute: ComputeSelector | None = None
) -> Model:
    """Loads a directory, or else a hub name, that has a config, a tokenizer and safetensors."""
    with _translate_errors(name):
        files = _ModelFiles(name, revision)
        backbone, tokenizer = files.read_backbone_and_tokenizer()
        architecture = zlib.crc32(repr(_get_architecture(backbone)).encode())
        if select_compute:
            backbone = backbone.with_compute(select_compute(backbone))
        paths = files.find_weights()
        path_by_name = {key: p for p in paths for key in safetensors.safe_open(p, "np").keys()}  # noqa: SIM118
        checksums: dict[str, int] = {}

        def read_tensor(names: list[str], shape: tuple[int, ...]) -> np.ndarray:
            if (key := next((key for key in names if key in path_by_name), None)) is None:
                raise ValueError(f"its weights lack {names[0]}")
            # An open file's pages would stay resident, beside their copies.
            tensor = safetensors.safe_open(path_by_name[key], "np").get_tensor(key)
            if tensor.shape != shape:
                raise ValueError(f"{key} is {tensor.shape}, but config.json implies {shape}")
            checksums[names[0]] = zlib.crc32(tensor.astype(np.float32, copy=False).data)
            return tensor

        base_params = backbone.load_params(read_tensor)
    fingerprint = {
        "architecture": architecture,
        "weights": zlib.crc32(json.dumps(checksums, sort_keys=True).encode()),
        "tokenizer": tokenizer.fingerprint,
    }
    return Model(backbone, base_params, tokenizer, fingerprint, files.revision)


def load_tokenizer(name: str) -> Tokenizer:
    """Loads a model's tokenizer without its weights."""
    with _translate_errors(name):
        return _ModelFiles(name, None).read_backbone_and_tokenizer()[1]


def _get_architecture(backbone: Backbone) -> list[tuple[str, object]]:
    return sorted(item for item in vars(backbone).items() if item[0] != "compute")


@contextlib.contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, tokenizers and safetensors share no narrower class.
        cause = summarize_error(error)
        if isinstance(error, hub_errors.GatedRepoError):
            cause = "it is gated. Accept its terms on its hub page, and run `hf auth login`"
        elif isinstance(error, hub_errors.RevisionNotFoundError):
            cause = f"the hub has no such model_revision ({cause})"
        elif type(error).__module__ == hub_errors.__name__:
            cause = f"there is no such directory, and the hub did not serve that name ({cause})"
        raise BilevelError(f"Can't load the model {name!r}: {cause}.") from error


class _ModelFiles:
    """The files of a directory, or of one commit on the hub, which is then `revision`."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._is_local = name, Path(name).is_dir()
        self.revision = None if self._is_local else revision
        self._uncached: list[str] = []  # Files that may exist on a hub that did not answer.
        self._config_path = self._require("config.json", "it has no config.json")
        if not self._is_local:  # The hub's cache names a snapshot's directory by its commit.
            self.revision = self._config_path.parent.name

    def read_backbone_and_tokenizer(self) -> tuple[Backbone, Tokenizer]:
        values = parse_json(self._config_path.read_bytes())
        if (model_type := values.get("model_type")) not in BACKBONES:
            raise ValueError(f"its model_type is {model_type!r}, not one of {', '.join(BACKBONES)}")
        backbone = BACKBONES[model_type].from_config(values)
        cause = f"it has no tokenizer.json, and spiece.model is not read. {CONVERSION_ADVICE}"
        definition = json.loads(self._require("tokenizer.json", cause).read_bytes())
        return backbone, backbone.build_tokenizer(definition, self._read_text)

    def find_weights(self) -> list[Path]:
        if path := self._find("model.safetensors"):
            return [path]
        if index := self._find("model.safetensors.index.json"):
            names = sorted(set(parse_json(index.read_bytes())["weight_map"].values()))
            return [self._require(name, f"its shard {name} is missing") for name in names]
        if shards := sorted(self._config_path.parent.glob("model-*-of-*.safetensors")):
            return shards
        raise self._build_error(
            "it has no model.safetensors, and pickled weights (pytorch_model.bin) are never read. "
            + CONVERSION_ADVICE
        )

    def _read_text(self, file_name: str) -> str | None:
        return path.read_text(encoding="utf-8") if (path := self._find(file_name)) else None

    def _find(self, file_name: str) -> Path | None:
        if self._is_local:
            return path if (path := Path(self._name, file_name)).is_file() else None
        try:
            download = huggingface_hub.hf_hub_download
            return Path(download(self._name, file_name, revision=self.revision))
        except hub_errors.LocalEntryNotFoundError:
            # The cache also records the files that a commit lacks.
            if not huggingface_hub.try_to_load_from_cache(
                self._name, file_name, revision=self.revision
            ):
                self._uncached.append(file_name)
        except hub_errors.EntryNotFoundError:
            pass
        return None

    def _require(self, file_name: str, cause: str) -> Path:
        self._uncached.clear()
        if (path := self._find(file_name)) is None:
            raise self._build_error(cause)
        return path

    def _build_error(self, cause: str) -> ValueError:
        if self._uncached:
            cause = f"there is no such directory, and neither hub nor cache has {self._uncached[0]}"
        return ValueError(cause)
