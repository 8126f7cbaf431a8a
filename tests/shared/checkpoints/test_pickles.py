"""Every loader passes a pickle through the one guard."""

import contextlib
import pickle
import shutil
import tarfile
import warnings
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from shared.checkpoints import pickles
from shared.checkpoints.tensors import Tensors
from shared.checkpoints.transformers_models import load_pretrained
from shared.errors import StartupError
from shared.finetunes.preparing import loadable
from support import asr, classifier, finetunes, gpt, host, whisper
from support.handlers import ROOT, make_handler
from support.pickles import MakesFolder, pickled_copy
from support.server import VLLM_BIN, VLLM_ENVIRONMENT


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
    from transformers import AutoModelForCausalLM

    load_pretrained(AutoModelForCausalLM, folder, torch.float32, torch.device("cpu"))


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


@contextlib.contextmanager
def refused_by_an_old_torch(monkeypatch, name):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("torch was given the file"))
    old = SimpleNamespace(**vars(torch) | {"__version__": "2.5.1+cu121"})
    monkeypatch.setattr(pickles, "torch", old)  # other libraries need the true version
    with pytest.raises(StartupError, match=rf"{name} is a pickle.*`endpoint-handlers publish"):
        yield


def test_an_old_torch_is_given_no_pickle(loader, monkeypatch):
    file, load = loader
    with refused_by_an_old_torch(monkeypatch, file.name):
        load(file.parent)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["adapter_model.bin", "pytorch_model.bin"])
@pytest.mark.parametrize("by", ["us", "transformers"])
def test_nor_an_adapter_or_its_base_model(tmp_path, monkeypatch, name, by):
    from transformers import GPT2LMHeadModel

    base, adapter = finetunes.save_gpt2(tmp_path / "base"), tmp_path / "adapter"
    finetunes.adapt(GPT2LMHeadModel.from_pretrained(base), adapter)
    if by == "transformers":  # which follows an adapter that lies beside whole weights
        shutil.copytree(base, adapter, dirs_exist_ok=True)
    safe = (
        adapter / "adapter_model.safetensors" if "adapter" in name else base / "model.safetensors"
    )
    torch.save(load_file(safe), safe.with_name(name))
    safe.unlink()
    with refused_by_an_old_torch(monkeypatch, name):
        stock_language_model(adapter) if by == "transformers" else loadable(str(adapter), "gpt")


@pytest.mark.parametrize(("kind", "name"), [("whisper", "tiny.pt"), ("gpt", "ckpt.pt")])
@pytest.mark.parametrize("archive", [True, False])
def test_nor_a_trainers_file(tmp_path, monkeypatch, kind, name, archive):
    torch.save({"a": torch.ones(2)}, tmp_path / name, _use_new_zipfile_serialization=archive)
    with refused_by_an_old_torch(monkeypatch, name):
        make_handler("custom_gpt" if kind == "gpt" else "whisper_fr", tmp_path / name)


@pytest.mark.long
@pytest.mark.vllm
def test_nor_is_vllm(tmp_path):
    whisper.random_checkpoint(tmp_path / "plain")
    source = pickled_copy(tmp_path / "plain", tmp_path / "pickled")
    code = (
        "import sys, handler, vllm_whisper.engine, shared.checkpoints.pickles\n"
        "shared.checkpoints.pickles.torch = type('Old', (), {'__version__': '2.5.1'})\n"
        "try: handler.EndpointHandler(sys.argv[1])\n"
        "except shared.errors.StartupError as error: print(error)"
    )
    command = (VLLM_BIN / "python", "-c", code, source)
    done = host.run(*command, cwd=ROOT / "whisper_vllm", **VLLM_ENVIRONMENT)
    assert "pytorch_model.bin is a pickle" in done.stdout


@pytest.mark.parametrize("version", ["2.6.0+cu124", "2.10.0"])
def test_a_newer_torch_reads_them(tmp_path, monkeypatch, version):
    torch.save({"a": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(torch, "__version__", version)
    assert Tensors.open(tmp_path).take("a").tolist() == [1, 1]
