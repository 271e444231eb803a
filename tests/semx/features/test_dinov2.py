"""Loading and running the network. tests/oracle compares its variants with torch."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from semx.errors import WeightsError
from semx.features import dinov2
from semx.features.dinov2 import PATCH_SIZE, Dinov2
from semx.features.dinov2.checkpoint import read_checkpoint

FIXTURES = Path(__file__).parents[1] / "storage" / "format_1"
PIXELS = np.random.default_rng(0).integers(0, 256, (28, 42, 3), np.uint8)


@pytest.fixture(scope="module")
def checkpoint():
    """The first layer of the published network."""
    published_checkpoint = read_checkpoint(Dinov2().weights, PATCH_SIZE)
    tensors = {
        name: tensor
        for name, tensor in published_checkpoint.tensors.items()
        if ".layer." not in name or ".layer.0." in name
    }
    return published_checkpoint.config | {"num_hidden_layers": 1}, tensors


def write_checkpoint(directory, config, tensors):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(tensors, directory / "model.safetensors")
    return Dinov2(str(directory))


def run_offline(cache_directory, *arguments):
    """Run the command with a hub address on which every connection is refused."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{unused_socket.getsockname()[1]}",
            "HF_HUB_CACHE": str(cache_directory),
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-P", "-m", "semx", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_extract_tokens_tiled_image_keeps_token_positions(monkeypatch):
    def sample_patch_corners(pixels, settings):
        return np.vstack([[0, 0, 0], pixels[::14, ::14].reshape(-1, 3)]).astype(np.float16)

    monkeypatch.setattr(dinov2, "run_network", sample_patch_corners)
    expected = np.random.default_rng(0).integers(0, 256, (50, 100, 3), np.uint8)
    patch_tokens, _ = Dinov2().extract_tokens(expected.repeat(14, 0).repeat(14, 1), 5000)
    assert np.array_equal(patch_tokens, expected)


def test_load_network_other_fingerprint_raises():
    with pytest.raises(WeightsError, match="does not contain the weights"):
        Dinov2(fingerprint="0" * 64).load_network()


def test_load_network_sharded_checkpoint_with_head_equals_single_file(checkpoint, tmp_path):
    config, tensors = checkpoint
    bfloat16_tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
    float32_tensors = {name: tensor.astype(np.float32) for name, tensor in bfloat16_tensors.items()}
    expected = write_checkpoint(tmp_path / "single", config, float32_tensors).load_network()

    prefixed_tensors = {f"dinov2.{name}": tensor for name, tensor in bfloat16_tensors.items()}
    prefixed_tensors["classifier.bias"] = np.zeros(3, np.float32)
    weight_map = {name: f"{index % 2}.safetensors" for index, name in enumerate(prefixed_tensors)}
    for file_name in set(weight_map.values()):
        shard = {
            name: prefixed_tensors[name]
            for name in prefixed_tensors
            if weight_map[name] == file_name
        }
        save_file(shard, tmp_path / file_name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    shutil.copy(tmp_path / "single/config.json", tmp_path)
    actual = Dinov2(str(tmp_path)).load_network()

    assert actual.fingerprints == expected.fingerprints
    assert np.array_equal(actual.run(PIXELS), expected.run(PIXELS))


def test_run_register_tokens_precede_patches(checkpoint, tmp_path):
    config, tensors = checkpoint
    registers = {"embeddings.register_tokens": np.ones((1, 4, 384), np.float32)}
    config = config | {"model_type": "dinov2_with_registers"}
    tokens = write_checkpoint(tmp_path, config, tensors | registers).load_network().run(PIXELS)
    assert tokens.shape == (1 + 4 + 2 * 3, 384)
    assert np.allclose(tokens[1:5], tokens[1], atol=1e-5)
    assert not np.allclose(tokens[5], tokens[1], atol=0.1)


@pytest.mark.parametrize(
    ("config_changes", "message"),
    [
        ({"model_type": "vit"}, "not a DINOv2 network"),
        ({"patch_size": 16}, "not a DINOv2 network"),
        ({"hidden_act": "relu"}, "expected hidden_act 'gelu'"),
        ({"num_hidden_layers": 2}, "has no tensor 'encoder.layer.1"),
    ],
)
def test_load_network_unsupported_config_raises(checkpoint, tmp_path, config_changes, message):
    config, tensors = checkpoint
    with pytest.raises(WeightsError, match=message):
        write_checkpoint(tmp_path, config | config_changes, tensors).load_network()


def test_load_network_incomplete_directory_raises(checkpoint, tmp_path):
    settings, weights_path = write_checkpoint(tmp_path, *checkpoint), tmp_path / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-1])
    with pytest.raises(WeightsError, match="corrupt checkpoint"):
        settings.load_network()
    weights_path.unlink()
    with pytest.raises(WeightsError, match=r"contains no model\.safetensors"):
        settings.load_network()
    with pytest.raises(WeightsError, match="neither a directory nor"):
        Dinov2(str(tmp_path / "missing")).load_network()


def test_detect_offline_without_weights_prints_one_line(tmp_path):
    images = FIXTURES / "cart.jpg", shutil.copy(FIXTURES / "cart.jpg", tmp_path)
    result = run_offline(tmp_path / "cache", "detect", FIXTURES / "dinov2.semx", *images)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "--preset sift" in line


def test_detect_offline_with_cached_weights_succeeds():
    from huggingface_hub.constants import HF_HUB_CACHE

    Dinov2().load_network()
    result = run_offline(HF_HUB_CACHE, "detect", FIXTURES / "dinov2.semx", FIXTURES / "cart.jpg")
    assert (result.returncode, result.stderr) == (0, "")
    assert "cart " in result.stdout


def test_detect_imports_no_torch_and_disables_telemetry():
    # In this process, other tests import modules and restore the environment.
    script = """
import os, sys, semx
semx.Detector.load(sys.argv[1]).detect(sys.argv[2])
print("onnxruntime" in sys.modules, "torch" in sys.modules, os.getenv("ORT_DISABLE_TELEMETRY"))
"""
    command = [sys.executable, "-P", "-c", script, FIXTURES / "dinov2.semx", FIXTURES / "cart.jpg"]
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.split() == ["True", "False", "1"]
