"""Every loader passes a pickle through the one guard."""

import pickle
import tarfile
import warnings

import pytest
import torch

from shared.checkpoint import Tensors
from shared.errors import StartupError
from shared.runtime.device import choose_runtime
from shared.settings import Settings
from support import asr, classifier, gpt, whisper
from support.handlers import make_handler
from support.pickles import MakesFolder, pickled_copy


def tar(file):
    """Old torch reads a tar archive freely. This one starts as a plain pickle does."""
    payload = file.with_name("storages")
    payload.write_bytes(pickle.dumps(MakesFolder(file.with_name("ran"))))
    encoding = {"encoding": "latin-1", "format": tarfile.USTAR_FORMAT}
    with tarfile.open(file, "w", **encoding) as archive:
        archive.add(payload, "\x80\x02")
        archive.add(payload, "storages")


def torchscript(file):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(torch.nn.Linear(1, 1), torch.zeros(1)).save(str(file))


def stock_language_model(folder):
    from speech_llm import transformers_models
    from transformers import AutoModelForCausalLM

    transformers_models.load_pretrained(
        AutoModelForCausalLM, folder, choose_runtime(Settings("cpu", "float32"))
    )


@pytest.fixture(params=["whisper", "gpt", "packed classifier", "stock classifier", "stock llm"])
def loader(request, tmp_path):
    """A good pickled checkpoint's file, and a function that loads its folder."""
    source = tmp_path / "source"
    if request.param == "whisper":
        whisper.random_checkpoint(source)
        load = whisper.load
    elif request.param == "gpt":
        source.mkdir()
        gpt.save_bare(source, gpt.nano_state(gpt.reference()), n_head=4)
        gpt.save_tokenizer(source)

        def load(folder):
            make_handler("custom_gpt", folder, DTYPE="float32")
    elif request.param == "stock llm":
        asr.write_language_model(source, "gpt2")
        load = stock_language_model
    else:
        source = classifier.tiny("bert" if "packed" in request.param else "electra")
        load = classifier.start
    return pickled_copy(source, tmp_path / "pickled") / "pytorch_model.bin", load


def test_a_pickle_loads_but_not_as_tar_or_torchscript(loader, monkeypatch):
    file, load = loader
    load(file.parent)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("torch was given the file"))
    for write, message in [(tar, "torch.save did not write it"), (torchscript, "TorchScript")]:
        write(file)
        with pytest.raises(StartupError, match=message):
            load(file.parent)
    assert not file.with_name("ran").exists()


@pytest.mark.parametrize(("version", "warns"), [("2.5.1+cu121", True), ("2.10.0", False)])
@pytest.mark.parametrize("archive", [True, False])
def test_an_old_torch_loads_with_a_warning(tmp_path, monkeypatch, logged, version, warns, archive):
    file = tmp_path / "pytorch_model.bin"
    torch.save({"a": torch.ones(2)}, file, _use_new_zipfile_serialization=archive)
    monkeypatch.setattr(torch, "__version__", version)
    assert Tensors.open(tmp_path).take("a").tolist() == [1, 1]
    assert any(line.startswith(f"WARNING {file} is a pickle") for line in logged) == warns
